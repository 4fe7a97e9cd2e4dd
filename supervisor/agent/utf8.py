"""Make text valid UTF-8, and shorten it to a size in bytes without splitting a character."""


def replace_surrogates(text: str) -> str:
    """Put "?" for the lone surrogates of a non-UTF-8 command line, which JSON cannot carry."""
    return text.encode(errors="replace").decode()


def truncate(text: str, limit: int) -> str:
    """The beginning of the text, in at most `limit` bytes."""
    return text[:limit].encode()[:limit].decode(errors="ignore")


def truncate_middle(text: str, limit: int) -> str:
    """The text in at most `limit` bytes: two thirds from its head, a marker, then its tail."""
    if len(data := text.encode()) <= limit:
        return text
    marker = "\n[... {} bytes omitted ...]\n"
    if (room := limit - len(marker.format(len(data)))) < 3:
        return truncate(text, limit)
    head, tail = truncate(text, room - room // 3), data[-(room // 3) :].decode(errors="ignore")
    return head + marker.format(len(data) - len((head + tail).encode())) + tail
