"""Runs, and the registry of what takes part in them."""
