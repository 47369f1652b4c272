"""Runs that save their state as they go, and continue from it after being killed."""
