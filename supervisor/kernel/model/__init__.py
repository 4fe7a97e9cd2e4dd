"""The kernel's values and pure rules."""
