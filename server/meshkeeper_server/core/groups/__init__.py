"""Requests for groups: their grants, and the requests that can never be granted."""
