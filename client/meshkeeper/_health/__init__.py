"""A worker's watch over its own groups: reports of its progress, and recovery from failures."""
