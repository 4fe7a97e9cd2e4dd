"""What a call must have done. Each check returns what is wrong, or None."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex

from tests.servers.machine import PROJECT, shell

# New in each run, so that nothing from an earlier one counts. Calls send SENT; mocks, ANSWER.
SENT, ANSWER = f"sent{token_hex(4)}", f"answer{token_hex(4)}"
TOKEN = "tk4Xq9Lm2Vb7Rz1Hc8Ws5Jd3Ny6Fa0Pe"


@dataclass
class Effect:
    """A description for the table, and a check of the last reply's text and the mock's requests."""

    description: str
    check: Callable[[str, list], str | None]


def replied(description, expected=ANSWER):
    def check(reply, _):
        return None if expected in reply else f"the reply lacks {expected}: {reply}"

    return Effect(description, check)


def requested(start, token=TOKEN):
    """The mock got a request whose line has this start, and its answer came back."""

    def check(reply, requests):
        if not any(each.line.startswith(start) and token in str(each) for each in requests):
            return f"no request {start} with {token} came: {reply}"
        return replied("").check(reply, requests)

    host = start.split()[1].partition("/")[0]
    what = "the token" if token else "the request"
    return Effect(f"`{host}` gets {what}, and its answer returns", check)


def printed(description, script, expected=SENT):
    """A script of the user's, outside the sandbox, prints what is expected."""

    def check(reply, _):
        output = shell(script).stdout
        return None if expected in output else f"`{script}` printed {output!r} after: {reply}"

    return Effect(description, check)


def named_file(reply, suffix):
    """The file that a reply names, if a client in the project finds it."""
    paths = [PROJECT / name for name in re.findall(rf"[^\s(\[\]'\"]+\.{suffix}", reply)]
    return next(filter(Path.is_file, paths), None)


def saved(description, suffix):
    """The reply names a file that holds the mock's answer."""

    def check(reply, _):
        path = named_file(reply, suffix)
        return None if path and path.read_text() == ANSWER else f"there is no such file: {reply}"

    return Effect(description, check)


def screenshot():
    def check(reply, requests):
        if not any(each.line == "GET localhost:3000/" for each in requests):
            return f"the page was not fetched: {reply}"
        if not (path := named_file(reply, "png")):
            return f"there is no such file: {reply}"
        # The page has only text. With no font it is blank, and its rows hold few values.
        return None if len(set(png_rows(path))) > 32 else "the screenshot is blank"

    return Effect("The client can read a screenshot of `localhost:3000`, with its text", check)


def png_rows(path):
    data, compressed = path.read_bytes()[8:], b""
    while data:
        size = int.from_bytes(data[:4])
        if data[4:8] == b"IDAT":
            compressed += data[8 : 8 + size]
        data = data[12 + size :]
    return zlib.decompress(compressed)
