"""Secrets' placeholders, and the masking of their values."""
