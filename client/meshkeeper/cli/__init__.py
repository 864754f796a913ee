"""The `meshkeeper` command. Nothing here imports torch."""
