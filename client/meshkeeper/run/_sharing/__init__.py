"""Sharing: builds each group once, gives each request a handle on it, and guards their use."""
