"""Measures Meshkeeper beside what one would use instead. docs/performance.md has the method."""
