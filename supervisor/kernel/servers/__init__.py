"""Supervised servers."""
