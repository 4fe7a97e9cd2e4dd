"""The folder that is put on every extension's PYTHONPATH, so that `import plugsup` works there.

plugsup itself imports none of it.
"""
