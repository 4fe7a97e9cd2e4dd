"""JSON-RPC 2.0 messages as values, to and from lines. No I/O, and decoding never raises."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import msgspec
from msgspec import Raw, Struct

from supervisor.ipc.framing import EDGE_BYTES, DroppedLine

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

# A batch is split all at once, at a cost many times its size.
MAX_BATCH_BYTES = 256 * 1024
MAX_MENDED_BYTES = 8 * 1024 * 1024
# Of a line, besides the one member that is kept of it.
MAX_KEPT_ENVELOPE = 1024

Id: TypeAlias = int | str
T = TypeVar("T")

_ABSENT = Raw()
_NULL = Raw(b"null")
_NO_PARAMS = Raw(b"{}")
_encode = msgspec.json.Encoder().encode


class Error(Struct, frozen=True, omit_defaults=True):
    code: int
    message: str
    data: Raw = _ABSENT


class Request(Struct, frozen=True):
    id: Id
    method: str
    params: Raw

    @property
    def weight(self) -> int:
        """What it counts for against a budget."""
        return len(self.params) + len(self.method) + (len(self.id) if type(self.id) is str else 0)


class Notification(Struct, frozen=True):
    method: str
    params: Raw


class Reply(Struct, frozen=True):
    id: Id
    outcome: Raw | Error


class InvalidMessage(Struct, frozen=True):
    """A line that is no usable message. If its id could be read, someone is waiting for it."""

    error: Error
    head: bytes
    id: Id | None = None
    is_request: bool = False


Message: TypeAlias = Request | Notification | Reply | InvalidMessage


class _RpcEnvelope(Struct):
    id: Id | None = None
    method: str | None = None
    params: Raw = _NO_PARAMS
    result: Raw = _ABSENT
    error: Error | None = None


_decoder: Callable[[type], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)
_envelope = msgspec.json.Decoder(_RpcEnvelope).decode


def parse(raw: Raw | bytes, shape: type[T]) -> T | Error:
    """Read `raw` as `shape`, or say why it is not one."""
    try:
        found: T = _decoder(shape).decode(raw)
    except (ValueError, RecursionError) as fault:
        return Error(INVALID_PARAMS, str(fault))
    return found


def is_object(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("{")


def decode(line: bytes | DroppedLine) -> Iterator[Message]:
    """The messages on a line: none if it is blank, several if it is a batch."""
    if isinstance(line, DroppedLine):
        yield _salvage(Error(INVALID_REQUEST, line.reason), line.head, line.tail)
        return
    # Between tokens a CR is legal, but many readers end a line there. Passed on, it would let
    # a result smuggle a whole forged message to them.
    line = line.replace(b"\r", b" ").removeprefix(b"\xef\xbb\xbf").strip()
    if line.startswith(b"["):
        if len(line) > MAX_BATCH_BYTES:
            why = f"a batch may have {MAX_BATCH_BYTES} bytes; send its members one by one"
            yield InvalidMessage(Error(INVALID_REQUEST, why), line[:EDGE_BYTES])
            return
        batch = parse(line, list[Raw])
        if batch and not isinstance(batch, Error):
            yield from (_decode_one(bytes(member)) for member in batch)
            return
    if line:
        yield _decode_one(line)


def _decode_one(line: bytes) -> Message:
    try:
        if not line.isascii():
            line.decode()  # msgspec does not check the UTF-8 of what it keeps raw.
        found = _open(line)
    except msgspec.ValidationError as fault:
        error = Error(INVALID_REQUEST, str(fault))
    except (ValueError, RecursionError) as fault:
        error = Error(PARSE_ERROR, str(fault))
    else:
        if found.method is not None:
            params = _NO_PARAMS if found.params == _NULL else _alone(found.params, line)
            if found.id is None:
                return Notification(found.method, params)
            return Request(found.id, found.method, params)
        if found.id is not None and (failure := found.error):
            return Reply(found.id, Error(failure.code, failure.message, _alone(failure.data, line)))
        if found.id is not None and found.result:
            return Reply(found.id, _alone(found.result, line))
        error = Error(INVALID_REQUEST, "it is neither a request nor a reply to one")
    return _salvage(error, line[:EDGE_BYTES], line[-EDGE_BYTES:])


def _alone(member: Raw, line: bytes) -> Raw:
    """A Raw keeps its whole line alive, and the caps count only the member."""
    return member.copy() if member and len(line) - len(member) > MAX_KEPT_ENVELOPE else member


_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(b"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def _open(line: bytes) -> _RpcEnvelope:
    """JavaScript writes half a surrogate pair when it cuts an emoji, and msgspec refuses that."""
    try:
        return _envelope(line)
    except msgspec.DecodeError:
        if b"\0" in line or len(line) > MAX_MENDED_BYTES:
            raise
    # Escaped backslashes step aside meanwhile, so that each one left begins an escape.
    mended = _HALF_A_PAIR.sub(rb"\\ufffd", line.replace(b"\\\\", b"\0"), count=10_000)
    return _envelope(mended.replace(b"\0", b"\\\\"))


# A message has one member that can be large or broken. The others are scalars, and lie in an
# unbroken run from its opening brace or up to its closing one.
_MEMBER = rb'\s*"(\w+)"\s*:\s*("(?:[^"\\]|\\.)*"|-?\d+|null)\s*'
_LEADING = re.compile(rb"\s*\{(?:" + _MEMBER + rb",)*")
_TRAILING = re.compile(rb"(?:," + _MEMBER + rb"){1,3}\}\s*\Z")


def _salvage(error: Error, head: bytes, tail: bytes) -> InvalidMessage:
    members: dict[bytes, bytes] = {}
    if leading := _LEADING.match(head):
        trailing = _TRAILING.search(tail)
        members = dict(re.findall(_MEMBER, leading[0] + (trailing[0] if trailing else b"")))
    # Without "jsonrpc" it may be a JSON log line whose "id" means something else.
    text = members.get(b"id", b"") if b"jsonrpc" in members else b""
    found = parse(text, str) if text.startswith(b'"') else parse(text, int)
    return InvalidMessage(
        error, head, None if isinstance(found, Error) else found, b"method" in members
    )


def encode_request(id: Id, method: str, params: object) -> bytes:
    return _encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params}) + b"\n"


def encode_notification(method: str, params: object) -> bytes:
    return _encode({"jsonrpc": "2.0", "method": method, "params": params}) + b"\n"


def encode_reply(id: Id | None, outcome: object) -> bytes:
    member = "error" if isinstance(outcome, Error) else "result"
    return _encode({"jsonrpc": "2.0", "id": id, member: outcome}) + b"\n"
