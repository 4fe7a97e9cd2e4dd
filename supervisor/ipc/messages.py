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
MAX_KEPT_ENVELOPE = 1024

Id: TypeAlias = int | str
T = TypeVar("T")

_ABSENT = Raw()
_NULL = Raw(b"null")
_NO_PARAMS = Raw(b"{}")
_encode = msgspec.json.Encoder().encode


class Error(Struct, frozen=True, omit_defaults=True):
    """A JSON-RPC error. Functions return one as a value; it is never raised."""

    code: int
    message: str
    data: Raw = _ABSENT

    def __post_init__(self) -> None:
        """Make any empty `data` the default, or it would be encoded as `"data":`, with no value."""
        if not self.data:
            msgspec.structs.force_setattr(self, "data", _ABSENT)


class Request(Struct, frozen=True):
    """A message that expects a `Reply` with the same id."""

    id: Id
    method: str
    params: Raw

    @property
    def weight(self) -> int:
        """The bytes that the request counts for against a budget."""
        return len(self.params) + len(self.method) + (len(self.id) if type(self.id) is str else 0)


class Notification(Struct, frozen=True):
    """A message that gets no reply."""

    method: str
    params: Raw


class Reply(Struct, frozen=True):
    """The result of a request, or its error."""

    id: Id
    outcome: Raw | Error


class InvalidMessage(Struct, frozen=True):
    """A line that is no usable message. `id` is set if it could be read, as someone may wait."""

    error: Error
    head: bytes
    id: Id | None = None
    is_request: bool = False


Message: TypeAlias = Request | Notification | Reply | InvalidMessage


class _RpcEnvelope(Struct):
    """The members of any kind of message, decoded in one pass."""

    id: Id | None = None
    method: str | None = None
    params: Raw = _NO_PARAMS
    result: Raw = _ABSENT
    error: Error | None = None


class _FloatIdReply(Struct):
    """A reply from a language whose only numbers are floats, which may answer id 5 as 5.0."""

    id: float
    method: None = None
    result: Raw = _ABSENT
    error: Error | None = None


_decoder: Callable[[type], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)
_decode_strictly = msgspec.json.Decoder(_RpcEnvelope).decode


def parse(raw: Raw | bytes, shape: type[T]) -> T | Error:
    """Decode `raw` as `shape`, or return an `Error` that says why it does not fit."""
    try:
        value: T = _decoder(shape).decode(raw)
    except (ValueError, RecursionError) as error:
        return Error(INVALID_PARAMS, str(error))
    return value


def as_sent_id(id: Id) -> Id:
    """Turn an echoed id or progress token back into the integer that we sent.

    We count from 1, and some peers echo 5 as "5". Never use this on an id that the other end
    chose, for which 5 and "5" are different.
    """
    return int(id) if isinstance(id, str) and re.fullmatch("[1-9][0-9]{0,18}", id) else id


def is_object(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("{")


def to_raw(value: object) -> Raw:
    return Raw(_encode(value))


def members_of(raw: Raw | bytes) -> dict[str, Raw]:
    """The members of a JSON object. Anything else has none."""
    members = parse(raw, dict[str, Raw])
    return {} if isinstance(members, Error) else members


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
            reason = f"a batch may have {MAX_BATCH_BYTES} bytes; send its members one by one"
            yield InvalidMessage(Error(INVALID_REQUEST, reason), line[:EDGE_BYTES])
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
        envelope = _decode_envelope(line)
    except msgspec.ValidationError as invalid:
        error = Error(INVALID_REQUEST, str(invalid))
    except (ValueError, RecursionError) as malformed:
        error = Error(PARSE_ERROR, str(malformed))
    else:
        id = envelope.id
        if envelope.method is not None:
            params = _NO_PARAMS if envelope.params == _NULL else _detach(envelope.params, line)
            if id is None:
                return Notification(envelope.method, params)
            return Request(id, envelope.method, params)
        if id is not None and (failure := envelope.error):
            return Reply(id, Error(failure.code, failure.message, _detach(failure.data, line)))
        if id is not None and envelope.result:
            return Reply(id, _detach(envelope.result, line))
        error = Error(INVALID_REQUEST, "it is neither a request nor a reply to one")
    return _salvage(error, line[:EDGE_BYTES], line[-EDGE_BYTES:])


def _detach(member: Raw, line: bytes) -> Raw:
    """Copy a member out of a much longer line.

    A Raw keeps its whole line in memory, while the budgets count only the member.
    """
    return member.copy() if member and len(line) - len(member) > MAX_KEPT_ENVELOPE else member


_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(b"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def _decode_envelope(line: bytes) -> _RpcEnvelope:
    """Decode a line, and forgive two common mistakes that msgspec refuses.

    One is a reply's id of 5.0 for 5. The other is half a surrogate pair, which JavaScript writes
    when it cuts an emoji, and which becomes U+FFFD here.
    """
    try:
        return _decode_strictly(line)
    except msgspec.ValidationError:
        reply = parse(line, _FloatIdReply)
        if isinstance(reply, Error) or not reply.id.is_integer():
            raise
        return _RpcEnvelope(int(reply.id), result=reply.result, error=reply.error)
    except msgspec.DecodeError:
        if b"\0" in line or len(line) > MAX_MENDED_BYTES:
            raise
    # NUL stands in for each escaped backslash meanwhile, so that every backslash begins an escape.
    mended = _LONE_SURROGATE.sub(rb"\\ufffd", line.replace(b"\\\\", b"\0"), count=10_000)
    return _decode_strictly(mended.replace(b"\0", b"\\\\"))


_MEMBER = rb'\s*"(\w+)"\s*:\s*("(?:[^"\\]|\\.)*"|-?\d+|null)\s*'
_LEADING = re.compile(rb"\s*\{(?:" + _MEMBER + rb",)*")
_TRAILING = re.compile(rb"(?:," + _MEMBER + rb"){1,3}\}\s*\Z")


def _salvage(error: Error, head: bytes, tail: bytes) -> InvalidMessage:
    """Find the id of a message that cannot be decoded, so that whoever waits gets the error.

    A message has one member that can be large or broken. The others are scalars, and lie in an
    unbroken run from its opening brace or up to its closing one.
    """
    members: dict[bytes, bytes] = {}
    if leading := _LEADING.match(head):
        trailing = _TRAILING.search(tail)
        members = dict(re.findall(_MEMBER, leading[0] + (trailing[0] if trailing else b"")))
    # Without "jsonrpc" it may be a JSON log line whose "id" means something else.
    text = members.get(b"id", b"") if b"jsonrpc" in members else b""
    parsed = parse(text, str) if text.startswith(b'"') else parse(text, int)
    id = None if isinstance(parsed, Error) else parsed
    return InvalidMessage(error, head, id, is_request=b"method" in members)


def encode_request(id: Id, method: str, params: object) -> bytes:
    return _encode({"jsonrpc": "2.0", "id": id, "method": method, "params": params}) + b"\n"


def encode_notification(method: str, params: object) -> bytes:
    return _encode({"jsonrpc": "2.0", "method": method, "params": params}) + b"\n"


def encode_reply(id: Id | None, outcome: object) -> bytes:
    member = "error" if isinstance(outcome, Error) else "result"
    return _encode({"jsonrpc": "2.0", "id": id, member: outcome}) + b"\n"
