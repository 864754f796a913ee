"""Who has which rank: joining, presence, rosters, recovery, eviction, spares and resizing."""
