"""Measures Meshkeeper beside what one would use instead. The methods are in README.md."""
