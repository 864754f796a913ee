"""A survivor's part in a recovery."""
