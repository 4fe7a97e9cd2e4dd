"""Bring in the values that a client's entry refers to: `${...}` references, and its `envFile`.

A plain value is filled in now. A secret becomes a marker (see `values`). In a file for all of the
user's projects, the project's folder becomes `${WORKSPACE}`, which is filled in at each launch.
"""

import io
import os
import re
from collections.abc import Mapping

from dotenv.parser import parse_stream

from supervisor.bundle.limits import WorkBudget
from supervisor.importer.credentials import is_secret_name, looks_secret
from supervisor.importer.documents import lookup, read
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.values import CannotImportError, charge_text, secret_marker
from supervisor.launch import RefusedError, find_workspace
from supervisor.launch.containment import is_within
from supervisor.settings import MIB, WORKSPACE

FIXED_WORKSPACE = "its workspace is fixed to"

_BRACED = r"\$\{([^{}]{1,4096})\}"
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w{0,99})(?::-(.*))?", re.A | re.S)
# The variables that stand for the project's folder.
_WORKSPACE = ("workspaceFolder", "workspaceRoot", "cwd", "PWD", "CLAUDE_PROJECT_DIR", "WORKSPACE")
# In an envFile, a NUL could forge a marker, and dotenv takes quadratic time over a run of blanks.
MAX_BLANKS = 200
_UNSAFE_ENV_TEXT = re.compile(rf"\0|(?<![^\S\r\n])[^\S\r\n]{{{MAX_BLANKS + 1}}}")


class ReferenceExpander:
    """Expands the references of one file's entries, which share one budget of text.

    An untrusted file learns nothing of our environment, and reaches none of the user's secrets.
    `inputs` is VS Code's list of that name. Methods add to `notes` what the user should know.
    """

    def __init__(self, location: ConfigLocation, inputs: object, here: str) -> None:
        self._location, self._here = location, here
        self._budget = WorkBudget(MIB)
        declared = inputs if isinstance(inputs, list) else []
        self._inputs = {str(lookup(entry, "id")): entry for entry in declared}
        # These clients fill in nothing, so there a `${` may be part of a password.
        self._is_literal = location.client in ("codex", "claude-desktop", "zed")
        unbraced = r"|\$([A-Za-z_]\w*)" if location.client == "gemini" else ""
        self._pattern = re.compile(_BRACED + unbraced, re.A)
        if location.client == "opencode":
            self._pattern = re.compile(r"\{((?:env|file):[^{}]{1,4096})\}")

    def fill(self, text: str, notes: list[str], key: str = "", env: Mapping[str, str] = {}) -> str:
        """Expand the references in `text`.

        `key` names the variable or header whose value this is. `env` holds the server's own
        variables, which come before any other meaning of a name.
        """

        def expand(match: re.Match[str]) -> str:
            inner = match[match.lastindex or 0]
            if inner in env:
                # A secret stays a name here. `launchers` fills it in where that is safe.
                value = charge_text(env[inner], self._budget)
                return f"${{{inner}}}" if "\0" in value or looks_secret(inner, value) else value
            if self._is_literal:
                return match[0]
            # Gemini leaves what it cannot fill, as in the password `pa$word`.
            if match.lastindex == 2 and inner not in os.environ and not inner.isupper():
                return match[0]
            hide = is_secret_name(key) and match[0] == text
            return charge_text(self._value_of(inner, notes, hide), self._budget)

        if "\0" in text:
            raise CannotImportError("its entry holds a NUL")
        return self._pattern.sub(expand, text)

    def fill_fixed(self, text: str, notes: list[str], key: str = "") -> str:
        """Like `fill`, for what cannot follow the workspace: a URL or a header."""
        filled = self.fill(text, notes, key)
        if WORKSPACE in filled and not self._is_literal:
            return filled.replace(WORKSPACE, self._project_folder(notes))
        return filled

    def read_env_file(self, path: str) -> dict[str, str]:
        if "\0" in path:
            raise CannotImportError("its envFile is named by a secret")
        if WORKSPACE in path:  # This project's file, maybe a stranger's, would count in all.
            raise CannotImportError("its envFile changes with the project. Name one by its path")
        folder = self._location.project or os.path.dirname(self._location.file)
        path = os.path.realpath(os.path.join(folder, os.path.expanduser(path)))
        if self._location.is_untrusted and not is_within(path, folder):
            raise CannotImportError("its envFile lies outside the project")
        if _UNSAFE_ENV_TEXT.search(text := charge_text(read(path).text, self._budget)):
            raise CannotImportError(f"{path} holds a NUL, or over {MAX_BLANKS} blanks in a row")
        variables = {}
        # Not dotenv_values, which passes over a line that it cannot read.
        for key, value, (written, line), is_wrong in parse_stream(io.StringIO(text, newline=None)):
            if key and value is not None:
                variables[key] = value
            elif key or is_wrong:
                line += written.removesuffix(written.lstrip()).count("\n")
                raise CannotImportError(f"line {line} of {path} is not NAME=VALUE")
        return variables

    def secret(self, name: str) -> str:
        """The marker for the secret that an entry names as a variable."""
        if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.A) or looks_secret("", name):
            raise CannotImportError("its entry has a value where a variable's name belongs")
        return secret_marker("asked" if self._location.is_untrusted else "shared", name)

    def variable(self, name: str, default: str | None, notes: list[str], hide: bool = False) -> str:
        """Our value of a variable if that is safe to copy, or else its default or a marker.

        With `hide`, the value counts as a secret whatever it looks like.
        """
        marker, value = self.secret(name), os.environ.get(name)
        hide, is_untrusted = hide or is_secret_name(name), self._location.is_untrusted
        if value and not (hide or is_untrusted or looks_secret(name, value)):
            notes.append(f"${name} is fixed to the value that it has now")
            return value
        if default is None or (value and (hide or not is_untrusted)):
            return marker
        notes.append(f"${name} is fixed to its default")
        return default

    def _value_of(self, inner: str, notes: list[str], hide: bool) -> str:
        """The value of `${inner}`."""
        if inner.startswith("input:"):
            name = inner.removeprefix("input:")
            default = lookup(self._inputs, name, "default")
            hide = hide or is_secret_name(name) or lookup(self._inputs, name, "password")
            if isinstance(default, str) and "\0" not in default and not hide:
                notes.append(f"the input {name[:40]} is fixed to its default")
                return default
            return secret_marker("asked", name)
        if inner in ("/", "pathSeparator"):
            return "/"
        if not (match := _VARIABLE.fullmatch(inner)):
            raise CannotImportError("it has a ${...} that only its client can fill in")
        name, default = match.groups()
        if name in ("userHome", "HOME"):
            return os.path.expanduser("~")
        if name in _WORKSPACE:
            return self._location.project or WORKSPACE
        if name == "PLUGIN_DATA":
            return "${PLUGIN_DATA}"
        if name == "workspaceFolderBasename":
            return os.path.basename(self._project_folder(notes))
        return self.variable(name, default, notes, hide)

    def _project_folder(self, notes: list[str]) -> str:
        if self._location.project:
            return self._location.project
        try:
            notes.append(f"{FIXED_WORKSPACE} {find_workspace(self._here)}")
        except RefusedError:
            raise CannotImportError("it needs a workspace. Import it in a project") from None
        return self._here
