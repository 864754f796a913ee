"""How the commands print what they get from the coordinator."""
