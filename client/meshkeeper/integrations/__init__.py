"""`protect(trainer)` for training frameworks. Nothing else in Meshkeeper depends on these."""
