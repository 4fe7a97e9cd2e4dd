"""Tell credentials from other words in variables, headers, arguments and URLs. No I/O.

A variable or a header that is mistaken for a credential only ends up in the secret store, so those
tests are generous. The same mistake in a URL skips the server, and in an argument hides a part of
its command from the user, so those are stricter.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from urllib.parse import unquote

from supervisor.bundle.credentials import is_credential
from supervisor.importer.values import FOLDER_PLACEHOLDER, SECRET_MARKER, CannotImportError
from supervisor.store import SecretError
from supervisor.store.secrets import decode_secret

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_WORD = re.compile(
    r"\w*(?:token|secret|password|passwd|passphrase|passcode|(?:api|access|secret|private)key)"
    r"|key|pat|pass|pwd?|auth|authorization|bearer|cookie|cred(?:ential)?s?|jwt|dsn|sig|signature"
)
# A name that ends in one of these, as TOKEN_FILE or --auth-mode, is about a secret but is not one.
_ABOUT_SECRET = re.compile(
    r"file|path|dir|url|uri|endpoint|host|port|id|name|user|username|type|mode|method|provider"
    r"|scopes?|env|var|limit|timeout|ttl|enabled|disabled|required"
)
# Values that are not credentials: an on/off setting, a secret's marker, or a placeholder's path.
_BLANK = re.compile(
    r"(?i:|true|false|yes|no|on|off|none|[01]|bearer)|\0.*|\$\{(?:WORKSPACE|PLUGIN_DATA)\}(?:/.*)?"
)
# Also a path, or a variable that a shell is to fill in.
_HARMLESS = re.compile(
    _BLANK.pattern + r"""|(?:~|\.\.?|/[a-z]+)/.+|["']?\$\{?[A-Z_][A-Z0-9_]*\}?["']?"""
)
# Under such a name, what looks like a path or a variable is the credential itself.
_SURE_SECRET_NAME = re.compile(r"(?i)(?:pass|passwd|password|secret|token|api_?key)$")
_USERINFO = re.compile(r"://[^/\s:@]{0,200}+:[^\s@\0]{1,500}+@")
# After a web address's port, an "@" is in its path, as before a git ref or an npm scope.
_WEB_PORT = re.compile(r"(https?://[\w.-]{1,255}+):\d{1,5}/")
_PAIR = re.compile(
    r"""(?<![\w-])([\w-]{1,64}+)["']?(?:=|: *+)["']?(?:Bearer )?(?=([^\s&;,"']{1,200}))"""
)
_HOST = re.compile(r"(?:(?<=//)|@)[\w.:-]++(?!@)")
_LONG_WORD = re.compile(r"[A-Za-z0-9_-]{16,}")
_HEX = re.compile(r"[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
# A digest or a commit looks random, but only says which code is to run.
_PIN = re.compile(r"(?:@|#|sha\d{3}[:=])[0-9a-f]{40,}")
# One letter does not say what an option is for. These often stand for password, key and token.
_SHORT_OPTION = re.compile(r"-[pPkKt]")
_SETTING = re.compile(r"--.*|[\d.:]+|stdio|sse|(?:streamable-?)?http|python[\d.]*")
_DATABASE = re.compile(r"(?!http)[a-z+]{2,30}://")
_LOGIN = re.compile(r"(?:-u|--user) [^:\s]+:(?!\d*$)\S+")


def is_secret_name(name: str) -> bool:
    words = [word.lower() for word in _WORD.findall(name[:200])]
    if not words or words[0] in ("no", "max", "disable", "skip"):
        return False
    return any(map(_SECRET_WORD.fullmatch, words)) and not _ABOUT_SECRET.fullmatch(words[-1])


def looks_secret(name: str, value: str) -> bool:
    """Whether the value of a variable or a header is, or holds, a credential."""
    harmless = _BLANK if _SURE_SECRET_NAME.search(name) else _HARMLESS
    by_name = is_secret_name(name) and not harmless.fullmatch(value)
    is_path = value.startswith(("/", "~/", "${WORKSPACE}/", "${PLUGIN_DATA}/"))
    return by_name or _has_credential(value) or (not is_path and _is_opaque(value))


def checked_secret(name: str, value: str) -> str:
    """Return a credential, or raise CannotImportError if the secret store would not take it."""
    if FOLDER_PLACEHOLDER.search(value):
        raise CannotImportError(
            f"{name} joins a credential to a folder's placeholder. Use only one"
        )
    try:
        return decode_secret(name, value.encode(errors="surrogatepass"))
    except SecretError as error:
        raise CannotImportError(str(error)) from None


def has_credential_beside_markers(template: str) -> bool:
    return _has_credential(template) or _is_opaque(SECRET_MARKER.sub(" ", template))


def url_has_credential(url: str) -> bool:
    """Whether a URL holds a credential, even in its path or under an unknown name in its query."""
    return _has_credential(unquote(url)) or _is_opaque(_HOST.sub(" ", url))


def find_credential_argument(argv: Sequence[str]) -> int | None:
    """The position of the first word that is a credential, or has one in it."""
    for position, word in enumerate(argv):
        # A shell line, or a header, is several words in one.
        words = [argv[position - 1] if position else "", *word.split()]
        for before, part in pairwise(words):
            is_flag = re.fullmatch(r"--?[\w-]+", before) and is_secret_name(before)
            # Only the password of a database's URL is secret, and the rest says what it needs.
            is_database = before.lower().endswith("dsn") and _DATABASE.match(part)
            is_harmless = part.startswith("--") or _HARMLESS.fullmatch(part) or is_database
            if (is_flag or before.endswith("Bearer")) and not is_harmless:
                return position
            if part.startswith("http") and url_has_credential(_PIN.sub("", part)):
                return position
            if "/" not in part and _is_opaque(_PIN.sub("", part)):
                return position
        if _has_credential(word):
            return position
    return None


def find_short_option_credential(argv: Sequence[str], start: int) -> int | None:
    """The position, after `start`, of the first value of -p, -k, -t or -u that may be secret."""
    for position, (before, word) in enumerate(pairwise(argv[start:]), start + 1):
        is_plain = _SETTING.fullmatch(word) or _HARMLESS.fullmatch(word) or word == "."
        is_login = _LOGIN.fullmatch(f"{before} {word}")
        if is_login or (_SHORT_OPTION.fullmatch(before) and not is_plain):
            return position
    return None


def _has_credential(text: str) -> bool:
    """Whether text has a password in a URL, a private key, a known token, or NAME=secret."""
    text = SECRET_MARKER.sub("\0", text)
    pairs, words = _PAIR.findall(text), _LONG_WORD.findall(text)
    return bool(
        _USERINFO.search(_WEB_PORT.sub(r"\1/", text))
        or "PRIVATE KEY-----" in text
        or any(is_credential("", word) and re.search(r"\d|[A-Z]", word) for word in words)
        or any(is_secret_name(key) and not _HARMLESS.fullmatch(value) for key, value in pairs)
    )


def _is_opaque(text: str) -> bool:
    """Whether text has a UUID, a long hex number or a random word."""
    return bool(_HEX.search(text)) or any(map(_is_random, _LONG_WORD.findall(text)))


def _is_random(word: str) -> bool:
    """Whether a word switches between letters and digits often. Names do so a few times at most."""
    pieces = re.findall(r"[0-9]+|[A-Z]?[a-z]+|[A-Z]+", longest := max(word.split("-"), key=len))
    return len(longest) >= 20 and len(pieces) * 3 > len(longest) and any(map(str.isdigit, pieces))
