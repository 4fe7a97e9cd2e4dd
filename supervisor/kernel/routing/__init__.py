"""From a tool's name to its result."""
