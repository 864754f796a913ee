"""The coordinator and its sidecar. Nothing here imports torch."""
