"""Tell whether a JSON text would be costly to take apart, without taking it apart."""


def has_more_values(text: bytes, limit: int) -> bool:
    """Each value costs far more as an object than as text, and `[[[]]]` has no comma to count."""
    if _marks(text) <= limit:
        return False
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A member has at most two strings, and so four quotes.
    return text.count(b'"') > 4 * limit or _marks(b"".join(text.split(b'"')[::2])) > limit


def _marks(text: bytes) -> int:
    return text.count(b",") + text.count(b"[") + text.count(b"{")
