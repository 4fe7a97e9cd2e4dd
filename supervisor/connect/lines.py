"""Cut a stream into lines, and read as little of each as will do. No I/O."""

import json
import re
import sys
from typing import Any, TypeAlias

Line: TypeAlias = bytes | bytearray
Id: TypeAlias = int | str

EDGE = 512
LARGE_LINE_BYTES = 64 * 1024

_SCALAR = rb'\s*(?:"(?:[^"\\]|\\.)*"|-?\d+)\s*'
_LEADING = re.compile(rb'\s*\{(?:\s*"\w+"\s*:%s,)*' % _SCALAR)
_TRAILING = re.compile(rb'(?:,\s*"\w+"\s*:%s)*\}\s*\Z' % _SCALAR)
_HEAD = re.compile(
    rb'\{"jsonrpc":"2\.0",(?:"id":(-?\d+|"(?:[^"\\]|\\.)*"),)?(?:"method":"([^"]*))?'
)
_decode = json.JSONDecoder().raw_decode


class LineSplitter:
    """Gives only whole lines, each with its newline."""

    def __init__(self) -> None:
        # A longer line loses its middle. It is still too long, and its edges still hold its id.
        self.limit = sys.maxsize
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[Line]:
        if not self._partial and chunk.find(b"\n") == len(chunk) - 1 >= 0:
            return [chunk]
        found: list[Line] = []
        start = 0
        while end := chunk.find(b"\n", start) + 1:
            if self._partial:
                self._partial += chunk[:end]
                found.append(self._partial)
                self._partial = bytearray()
            else:
                found.append(chunk[start:end])
            start = end
        if start < len(chunk):
            self._partial += chunk[start:]
            del self._partial[self.limit : -EDGE]
        return found


def decode(line: Line) -> Any:
    """None if it does not begin with JSON."""
    try:
        return _decode(line.decode(errors="replace").lstrip("\ufeff \t\r"))[0]
    except (ValueError, RecursionError):
        return None


def skim(line: Line) -> Any:
    """Like `decode`, but a large tool call is known by its edges, and comes without parameters."""
    if len(line) > LARGE_LINE_BYTES:
        head, tail = _LEADING.match(line[:EDGE]), _TRAILING.search(line[-EDGE:])
        edges = decode(head[0] + b'"":0' + tail[0]) if head and tail else None
        if edges and "id" in edges and edges.get("method") == "tools/call":
            return edges
    return decode(line)


def id_and_method(line: Line) -> tuple[Id | None, str | None]:
    """The id and method of a line from the daemon, which writes them first.

    The rest may be a child's, and is never decoded or written anew.
    """
    if not (found := _HEAD.match(line)):
        return None, None
    id, method = found.groups()
    value = None if id is None else int(id) if id.isdigit() else decode(id)
    return value, None if method is None else method.decode()


def encode(**members: object) -> bytes:
    return json.dumps({"jsonrpc": "2.0", **members}, separators=(",", ":")).encode() + b"\n"
