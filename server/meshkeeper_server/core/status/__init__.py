"""Reads a job's live state for `describe`, the metrics and the timeline."""
