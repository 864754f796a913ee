"""The worker's side of watching: it tells the coordinator what it waits for, and its pace."""
