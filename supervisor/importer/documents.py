"""Read a client's JSON or TOML file, and look up values in what may have any shape."""

import json
import os
import stat
import tomllib
from collections.abc import Iterable
from typing import Any

from supervisor.importer import jsonc
from supervisor.importer.values import CannotImportError, RedactedStruct
from supervisor.packages.plugin_files import LONG_KEY as LONG_KEY
from supervisor.settings import MIB

# Claude Code keeps its history in the file that has its servers.
MAX_USER_FILE_BYTES = 64 * MIB


class ClientFile(RedactedStruct, frozen=True):
    """A client's file as it was saved, so that a rewrite can keep its encoding."""

    content: bytes
    encoding: str

    @property
    def text(self) -> str:
        return self.content.decode(self.encoding)


NO_FILE = ClientFile(b"", "utf-8")


def read(path: str, limit: int = MIB) -> ClientFile:
    try:
        # Opening a FIFO or a device may wait, or do something.
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise CannotImportError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise CannotImportError(f"{path} is larger than {limit // MIB} MiB")
        content.decode(encoding := json.detect_encoding(content))
    except OSError as error:
        raise CannotImportError(f"{path} cannot be read: {error.strerror}") from None
    except ValueError:
        raise CannotImportError(f"{path} is not UTF-8. Save it as UTF-8") from None
    return ClientFile(content, encoding)


def parse(text: str, path: str) -> dict[str, Any]:
    kind = "TOML" if path.endswith(".toml") else "JSON"
    if kind == "TOML" and LONG_KEY.search(text):
        raise CannotImportError(f"{path} is nested too deeply")
    try:
        document = tomllib.loads(text) if kind == "TOML" else jsonc.loads(text)
    except RecursionError:
        raise CannotImportError(f"{path} is nested too deeply") from None
    except ValueError as error:
        raise CannotImportError(f"{path} is not valid {kind}: {str(error)[-200:]}") from None
    if not isinstance(document, dict):
        raise CannotImportError(f"{path} must hold one JSON object")
    return document


def load(path: str, limit: int = MIB) -> dict[str, Any]:
    """Read and parse a file. A missing file is an empty document."""
    return parse(read(path, limit).text, path) if os.path.exists(path) else {}


def lookup(document: object, *keys: str) -> Any:
    """The value under these nested keys, or None if there is none."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def strings_at(documents: Iterable[object], *keys: str) -> list[str]:
    """The strings in the list that each document has under these keys."""
    lists = [value for doc in documents if isinstance(value := lookup(doc, *keys), list)]
    return [item for items in lists for item in items if isinstance(item, str)]


def tables_at(documents: Iterable[object], *keys: str) -> list[dict[str, Any]]:
    """The tables in the list that each document has under these keys."""
    lists = [value for doc in documents if isinstance(value := lookup(doc, *keys), list)]
    return [item for items in lists for item in items if isinstance(item, dict)]


def members_at(document: object, *keys: str) -> dict[str, Any]:
    """The table under these nested keys, or an empty one if there is none."""
    return value if isinstance(value := lookup(document, *keys), dict) else {}
