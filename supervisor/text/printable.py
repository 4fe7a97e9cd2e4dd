"""Keep foreign text from acting on the terminal or the log that shows it."""


def printable(text: str, limit: int = 2000) -> str:
    """Return one line of at most `limit` source characters, with controls spelled as escapes."""
    shown = text[:limit]
    if not shown.isprintable():
        shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
    return shown + "..." if len(text) > limit else shown
