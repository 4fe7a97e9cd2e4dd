"""The sandbox tiers (backends.py), and the Linux mechanisms that they are made of."""
