"""Cut a stream into lines, and read as little of each as will do. No I/O."""

import json
import re
import sys
from typing import Any, TypeAlias

Line: TypeAlias = bytes | bytearray
Id: TypeAlias = int | str

EDGE_BYTES = 512
LARGE_LINE_BYTES = 64 * 1024

_SCALAR = rb'\s*(?:"(?:[^"\\]|\\.)*"|-?\d+)\s*'
_LEADING = re.compile(rb'\s*\{(?:\s*"\w+"\s*:%s,)*' % _SCALAR)
_TRAILING = re.compile(rb'(?:,\s*"\w+"\s*:%s)*\}\s*\Z' % _SCALAR)
_HEAD = re.compile(
    rb'\{"jsonrpc":"2\.0",(?:"id":(-?\d+|"(?:[^"\\]|\\.)*"),)?(?:"method":"([^"]*))?'
)
_decode = json.JSONDecoder().raw_decode


class LineSplitter:
    """Turns chunks into whole lines, each with its newline.

    A line longer than `limit` loses its middle. It is still too long, so the daemon refuses it,
    and its edges still hold its id.
    """

    def __init__(self) -> None:
        self.limit = sys.maxsize
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[Line]:
        if chunk and not self._partial and chunk.find(b"\n") == len(chunk) - 1:
            return [chunk]
        lines: list[Line] = []
        start = 0
        while end := chunk.find(b"\n", start) + 1:
            if self._partial:
                self._partial += chunk[:end]
                lines.append(self._partial)
                self._partial = bytearray()
            else:
                lines.append(chunk[start:end])
            start = end
        if start < len(chunk):
            self._partial += chunk[start:]
            del self._partial[self.limit : -EDGE_BYTES]
        return lines


def decode(line: Line) -> Any:
    """The JSON value that a line begins with, or None."""
    try:
        return _decode(line.decode(errors="replace").lstrip("\ufeff \t\r"))[0]
    except (ValueError, RecursionError):
        return None


def skim(line: Line) -> Any:
    """Like `decode`, but of a large tool call read only the edges, and leave out the parameters."""
    if len(line) > LARGE_LINE_BYTES:
        head, tail = _LEADING.match(line[:EDGE_BYTES]), _TRAILING.search(line[-EDGE_BYTES:])
        edges = decode(head[0] + b'"":0' + tail[0]) if head and tail else None
        if edges and "id" in edges and edges.get("method") == "tools/call":
            return edges
    return decode(line)


def id_and_method(line: Line) -> tuple[Id | None, str | None]:
    """The id and method of a line from the daemon, which writes them first.

    The rest may be a child's, and is never decoded or written anew.
    """
    if not (match := _HEAD.match(line)):
        return None, None
    id, method = match.groups()
    name = None if method is None else method.decode()
    if id is None:
        return None, name
    return int(id) if id.isdigit() else decode(id), name


def encode(**members: object) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")).encode() + b"\n"
