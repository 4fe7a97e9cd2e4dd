"""What a child's error, command and call say about which paths matter to it."""

import os
import re
from collections.abc import Iterable

from supervisor.launch.watch.lookups import LookupGuard

MAX_TEXT = 16_000
MAX_PATHS = 200
# A path within other text, as in `--db=/srv/a.db`, `file:///srv/a.db` or an error's quotes.
_PATH = re.compile(r"(?<![\w.-])~?/[^\s'\"`:,;()\[\]{}\\]+")
# A shorter name would be found in any error.
_DISTINCTIVE_LENGTH = 3


class Clues:
    """The `error` with which a child or its call failed, and the texts that it was given.

    `command` are its arguments and the values of its variables. `call` are the strings among a
    call's arguments. Only paths that the `guard` allows count.
    """

    def __init__(
        self, error: str, command: Iterable[str], call: Iterable[str], guard: LookupGuard
    ) -> None:
        self.error, self.guard = error[:MAX_TEXT], guard
        self.in_call = _paths_in(call, guard)
        self.given = _paths_in(command, guard) | self.in_call
        self.paths = self.given | _paths_in([self.error], guard)

    def error_names(self, path: str) -> bool:
        """Whether the error has the whole path, or its last part with no folder before it."""
        name = os.path.basename(path)
        spellings = [path, f"./{name}"]
        if len(name) >= _DISTINCTIVE_LENGTH:
            spellings.append(name)
        spellings = [re.escape(each) for each in spellings if each in self.error]
        pattern = rf"(?<![\w.-])(?<!\w/)({'|'.join(spellings)})/?(?![\w/-]|\.\w)"
        return bool(spellings and re.search(pattern, self.error))


def _paths_in(texts: Iterable[str], guard: LookupGuard) -> set[str]:
    paths: list[str] = []
    for text in texts:
        if len(paths) > MAX_PATHS:
            break
        is_path = text.startswith(("/", "~/")) and "\0" not in text and guard.allows(_clean(text))
        if is_path and os.path.lexists(_clean(text)):
            paths.append(text)  # It may have spaces in it.
        else:
            paths += _PATH.findall(text[:MAX_TEXT].replace("\0", " "))
            if is_path and text.isprintable():
                paths.append(text)
    return set(filter(guard.allows, map(_clean, paths[:MAX_PATHS])))


def _clean(path: str) -> str:
    return "/" + os.path.normpath(os.path.expanduser(path)).lstrip("/")
