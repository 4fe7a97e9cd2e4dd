"""The Linux mechanisms that the sandbox tiers are made of."""
