"""The kernel under an agent loop of our own, and flows. It names no plugin."""
