"""What the core says of jobs and links, as immutable data. Nothing here sees live state."""
