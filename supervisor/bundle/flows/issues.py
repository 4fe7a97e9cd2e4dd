"""What the validator finds."""

import attrs

from supervisor.text import printable


@attrs.frozen
class FlowIssue:
    """`path` is the place in the document, such as `nodes.2.routes.0.to`."""

    code: str
    path: str
    message: str


def child_path(path: str, key: str) -> str:
    """Extend a path by a key of the author's, cut short: it may be repeated in many issues."""
    return f"{path}.{printable(key, 60)}".removeprefix(".")
