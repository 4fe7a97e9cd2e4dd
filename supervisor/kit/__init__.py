"""The folder that is on every extension's PYTHONPATH. plugsup itself imports none of it."""
