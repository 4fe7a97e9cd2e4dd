"""Put markers in place of the secrets among a server's arguments. No I/O.

The values go to the secret store, and come back only at each launch. `ps` shows them then, as it
does for a bare server, and the user is told so.
"""

import itertools
import re
from collections.abc import Mapping

from supervisor.importer import credentials, launchers
from supervisor.importer.values import SECRET_MARKER, BareServer, CannotImportError, secret_marker
from supervisor.launch.toolchain import SHELLS
from supervisor.settings import PLACEHOLDER_LOOKALIKE

# A shorter password is also an ordinary word, which masking would take out of every result.
MIN_PASSWORD = 8

_OPTION = re.compile(r"--?([\w-]+)=")
_LABEL = re.compile(r"([\w-]+)(?:=|: *)(?:(?i:bearer|basic) +)?")
_PASSWORD = re.compile(r"://[^/\s:@]*:([^\s/]+)@")


def mark_argument_secrets(
    server: BareServer, templates: Mapping[str, str], moved: dict[str, str], public: bool
) -> tuple[str, ...]:
    """Return the command with its markers, and add each literal credential to `moved`.

    `templates` are the server's variables that hold a secret. With `public`, nothing is taken for a
    credential by its looks. Raises CannotImportError for a secret where none may go.
    """
    argv = list(server.argv)
    if any(PLACEHOLDER_LOOKALIKE.search(SECRET_MARKER.sub("{", word)) for word in argv):
        raise CannotImportError("an argument holds a placeholder of plugsup's")
    values = {server.env[name] for name in templates if "\0" not in server.env[name]}
    for position, word in enumerate(argv):
        if not _is_shell(server):  # A shell fills these in itself.
            argv[position] = re.sub(r"\$\{(\w+)\}", lambda m: templates.get(m[1], m[0]), word)
        if not public and values.intersection([word, *re.split(r"""[\s=:"'@]""", word)]):
            _check_place(server, position)
            argv[position] = _move(argv, position, moved)
    while not public and (suspect := _find_credential(argv)) is not None:
        _check_place(server, suspect)
        argv[suspect] = _move(argv, suspect, moved)
    for position, word in enumerate(argv):
        if "\0" in word or (server.is_untrusted and _names_variable(word, templates)):
            _check_place(server, position)
    return tuple(argv)


def _is_shell(server: BareServer) -> bool:
    return launchers.program_of(server.argv[0]) in SHELLS and any(
        re.fullmatch("-[a-z]*c", word) for word in server.argv
    )


def _names_variable(word: str, names: Mapping[str, str]) -> bool:
    return any(name in names for name in re.findall(r"\$\{?(\w+)", word))


def _find_credential(marked: list[str]) -> int | None:
    argv = tuple(SECRET_MARKER.sub("\0", word) for word in marked)
    if (position := credentials.find_credential_argument(argv)) is not None:
        return position
    return credentials.find_short_option_credential(argv, launchers.server_arguments_start(argv))


def _check_place(server: BareServer, position: int) -> None:
    """Refuse a secret that would choose or become code, or that a stranger's file puts there."""
    is_container = launchers.is_container_engine(launchers.program_of(server.argv[0]))
    if position < (1 if is_container else launchers.server_arguments_start(server.argv)):
        problem = "which may not be part of what names the program"
    elif _is_shell(server):
        problem = "which may not be part of a shell line"
    elif server.is_untrusted:
        problem = "and a project's file may not put one where `ps` shows it"
    else:
        return
    raise CannotImportError(
        f"argument {position} holds a credential, an input or an unset variable, {problem}."
        " Pass it in env if the server allows; if it is none, use `add --public`"
    )


def _move(argv: list[str], position: int, moved: dict[str, str]) -> str:
    """Move as much of a word as is secret to `moved`, and return what takes the word's place."""
    word, before = argv[position], argv[position - 1]
    if "\0" in word:
        raise CannotImportError(f"argument {position} joins a credential to a reference. Use one")
    stem = before.lstrip("-") if re.fullmatch(r"--[\w-]+", before) else "argument"
    start, end = 0, len(word)
    if option := _OPTION.match(word):
        stem, start = option[1], option.end()
    if (label := _LABEL.match(word, start)) and credentials.is_secret_name(label[1]):
        stem, start = label[1], label.end()
    elif (password := _PASSWORD.search(word)) and len(password[1]) >= MIN_PASSWORD:
        rest = word[: password.start(1)] + "\0" + word[password.end(1) :]
        if password[1] not in rest and credentials.find_credential_argument([before, rest]) is None:
            stem, (start, end) = "password", password.span(1)
    keys = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    key = next(key for key in keys if moved.get(key, word[start:end]) == word[start:end])
    moved[key] = credentials.checked_secret(key, word[start:end])
    return word[:start] + secret_marker("moved", key) + word[end:]
