"""The one reader of the JSON that plugsup stores: an object whose "version" numbers its format.

The version is read first and alone, since another version may have any shape. So data from a
newer plugsup is never mistaken for damaged data, which the user would be told to delete.
"""

import json
import os
from typing import TypeVar

import msgspec

T = TypeVar("T")


class FormatError(ValueError):
    """Stored data cannot be read. The message gives the cause and the remedy."""


class DamagedError(FormatError):
    """The data is not JSON, has no version, or does not have the shape of its version."""


class VersionError(FormatError):
    """The data is in the format of another plugsup, and must be left as it is."""


class _VersionField(msgspec.Struct):
    """All that every format has in common."""

    version: int


def read_versioned(
    path: str | os.PathLike[str],
    shape: type[T],
    version: int,
    *,
    remedy: str = "Restore it, or delete it",
    surrogates: bool = False,
) -> T:
    """Read a file with `decode_versioned`. Also raises OSError, as for a missing file."""
    with open(path, "rb") as file:
        content = file.read()
    return decode_versioned(
        content, shape, version, name=os.fspath(path), remedy=remedy, surrogates=surrogates
    )


def decode_versioned(
    content: bytes | str,
    shape: type[T],
    version: int,
    *,
    name: str,
    remedy: str = "Restore it, or delete it",
    surrogates: bool = False,
) -> T:
    """Decode JSON of format `version` as `shape`, or raise DamagedError or VersionError.

    The error begins with `name`, and ends with `remedy` if the data is damaged.

    Pass `surrogates` for paths that `json.dumps` wrote. A file name that is not UTF-8 is then
    stored with lone surrogates, which msgspec refuses to parse. `shape` may hold no `Raw` then.
    """
    try:
        stored_version = _decode(content, _VersionField, surrogates).version
        if stored_version == version:
            return _decode(content, shape, surrogates)
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{name} is damaged ({error}). {remedy}") from None
    writer = "a newer" if stored_version > version else "an older"
    raise VersionError(
        f"{name} has format {stored_version}, from {writer} plugsup. Use the plugsup that wrote it"
    )


def _decode(content: bytes | str, shape: type[T], surrogates: bool) -> T:
    if surrogates:
        return msgspec.convert(json.loads(content), shape)
    return msgspec.json.decode(content, type=shape)
