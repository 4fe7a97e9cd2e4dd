"""Text as whole UTF-8 characters, within a size in bytes. Pure."""


def replace_surrogates(text: str) -> str:
    """A command line that is not UTF-8 leaves lone surrogates, which JSON cannot carry."""
    return text.encode(errors="replace").decode()


def truncate_middle(text: str, limit: int) -> str:
    """At most `limit` bytes: two thirds from the head, a marker, and a third from the tail."""
    if len(data := text.encode()) <= limit:
        return text
    marker = "\n[... {} bytes omitted ...]\n"
    if (room := limit - len(marker.format(len(data)))) < 3:
        return truncate(text, limit)
    head, tail = truncate(text, room - room // 3), data[-(room // 3) :].decode(errors="ignore")
    return head + marker.format(len(data) - len((head + tail).encode())) + tail


def truncate(text: str, limit: int) -> str:
    return text[:limit].encode()[:limit].decode(errors="ignore")
