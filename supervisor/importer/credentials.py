"""Find credentials. Pure.

A variable or a header that is mistaken for one only ends up in the store, so there the net is
wide. An argument or a URL that is mistaken for one costs the server, so there it is finer.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from urllib.parse import unquote

from supervisor.bundle.credentials import is_credential
from supervisor.importer.values import HOLE

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET = re.compile(
    r"\w*(?:token|secret|password|passwd|passphrase|passcode|(?:api|access|secret|private)key)"
    r"|key|pat|pass|pwd?|auth|authorization|bearer|cookie|cred(?:ential)?s?|jwt|dsn|sig|signature"
)
# What follows in TOKEN_FILE or --auth-mode says that it is about a secret, and is none.
_ABOUT = re.compile(
    r"file|path|dir|url|uri|endpoint|host|port|id|name|user|username|type|mode|method|provider"
    r"|scopes?|env|var|limit|timeout|ttl|enabled|disabled|required"
)
# A switch or a hole.
_BLANK = re.compile(r"(?i:|true|false|yes|no|on|off|none|[01]|bearer)|\0.*")
# Also a path, or a variable that a shell is to fill in.
_HARMLESS = re.compile(
    _BLANK.pattern + r"""|(?:~|\.\.?|/[a-z]+)/.+|["']?\$\{?[A-Z_][A-Z0-9_]*\}?["']?"""
)
# Under such a name, what looks like a path or a variable is the credential itself.
_OUTRIGHT = re.compile(r"(?i)(?:pass|passwd|password|secret|token|api_?key)$")
_USERINFO = re.compile(r"://[^/\s:@]{0,200}+:[^\s@\0]{1,500}+@")
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]{1,64}+)["']?(?:=|: *+)["']?(?:Bearer )?(?=([^\s&;,"']{1,200}))"""
)
_HOST = re.compile(r"(?:(?<=//)|@)[\w.:-]++(?!@)")
_RUN = re.compile(r"[A-Za-z0-9_-]{16,}")
_HEX = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
# A digest or a commit says which code is to run.
_PIN = re.compile(r"(?:@|#|sha\d{3}[:=])[0-9a-f]{40,}")
# One letter does not say what an option is for. These often stand for password, key and token.
_TERSE = re.compile(r"-[pPkKt]")
_SETTING = re.compile(r"--.*|[\d.:]+|stdio|sse|(?:streamable-?)?http|python[\d.]*")
_LOGIN = re.compile(r"(?:-u|--user) [^:\s]+:(?!\d*$)\S+")


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name[:200])]
    if not words or words[0] in ("no", "max", "disable", "skip") or _ABOUT.fullmatch(words[-1]):
        return False
    return any(map(_SECRET.fullmatch, words))


def looks_secret(name: str, value: str) -> bool:
    """For the value of a variable or a header."""
    harmless = _BLANK if _OUTRIGHT.search(name) else _HARMLESS
    named = is_secret_name(name) and not harmless.fullmatch(value)
    is_path = value.startswith(("/", "~/"))
    return named or _holds_one(value) or (not is_path and _is_opaque(value))


def has_credential_beside_holes(template: str) -> bool:
    return _holds_one(template) or _is_opaque(HOLE.sub(" ", template))


def url_has_credential(url: str) -> bool:
    """Some services put the key in the path, or under a name of their own in the query."""
    return _holds_one(unquote(url)) or _is_opaque(_HOST.sub(" ", url))


def find_credential_argument(argv: Sequence[str]) -> int | None:
    """The position of the first word that is a credential, or has one in it."""
    for position, word in enumerate(argv):
        # A shell line, or a header, is several words in one.
        words = [argv[position - 1] if position else "", *word.split()]
        for before, each in pairwise(words):
            is_flag = re.fullmatch(r"--?[\w-]+", before) and is_secret_name(before)
            if (is_flag or before.endswith("Bearer")) and not (
                each.startswith("--") or _HARMLESS.fullmatch(each)
            ):
                return position
            if each.startswith("http") and url_has_credential(_PIN.sub("", each)):
                return position
            if "/" not in each and _is_opaque(_PIN.sub("", each)):
                return position
        if _holds_one(word):
            return position
    return None


def find_short_option_credential(argv: Sequence[str], start: int) -> int | None:
    """From `start` on, the first word that may be a credential for all that its option tells."""
    for position, (before, word) in enumerate(pairwise(argv[start:]), start + 1):
        is_plain = _SETTING.fullmatch(word) or _HARMLESS.fullmatch(word) or word == "."
        if (_TERSE.fullmatch(before) and not is_plain) or _LOGIN.fullmatch(f"{before} {word}"):
            return position
    return None


def _holds_one(text: str) -> bool:
    text = HOLE.sub("\0", text)
    pairs = _PAIR.findall(text)
    return bool(
        _USERINFO.search(text)
        or "PRIVATE KEY-----" in text
        or any(is_credential("", run) and re.search(r"\d|[A-Z]", run) for run in _RUN.findall(text))
        or any(is_secret_name(key) and not _HARMLESS.fullmatch(value) for key, value in pairs)
    )


def _is_opaque(text: str) -> bool:
    return bool(_HEX.search(text)) or any(map(_is_random, _RUN.findall(text)))


def _is_random(run: str) -> bool:
    """Names change between letters and digits a few times at most, and random text often."""
    pieces = re.findall(r"[0-9]+|[A-Z]?[a-z]+|[A-Z]+", longest := max(run.split("-"), key=len))
    return len(longest) >= 20 and len(pieces) * 3 > len(longest) and any(map(str.isdigit, pieces))
