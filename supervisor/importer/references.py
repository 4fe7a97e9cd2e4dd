"""Fill in a client's `${...}`, now if it is no secret, and with a hole if it is one."""

import os
import re
from collections.abc import Mapping

from supervisor.bundle.limits import MIB, WorkBudget
from supervisor.importer.credentials import is_secret_name, looks_secret
from supervisor.importer.documents import lookup
from supervisor.importer.locations import ConfigLocation
from supervisor.importer.values import CannotImportError, charge_text, hole
from supervisor.launch import RefusedError, find_workspace

_BRACED = r"\$\{([^{}]{1,4096})\}"
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w{0,99})(?::-(.*))?", re.A | re.S)
_PROJECT = ("workspaceFolder", "workspaceRoot", "cwd", "PWD", "CLAUDE_PROJECT_DIR", "WORKSPACE")


class ReferenceExpander:
    """A foreign file learns nothing of our environment, and reaches none of the user's secrets."""

    def __init__(self, source: ConfigLocation, inputs: object, here: str) -> None:
        self._source = source
        self._here = here
        # For all of the file's entries.
        self.budget = WorkBudget(MIB)
        self._inputs = {
            str(lookup(i, "id")): i for i in (inputs if isinstance(inputs, list) else ())
        }
        # Codex and Claude Desktop fill in nothing, so there a `${` may be part of a password.
        self._literal = source.client in ("codex", "claude-desktop")
        bare = r"|\$([A-Za-z_]\w*)" * (source.client == "gemini")
        self._pattern = re.compile(_BRACED + bare, re.A)

    def fill(self, text: str, notes: list[str], key: str = "", own: Mapping[str, str] = {}) -> str:
        """`key` is the variable or header that has this text; `own` are the server's variables."""

        def filled(found: re.Match[str]) -> str:
            inner = found[found.lastindex or 0]
            if inner in own:
                # A secret stays a name here. Unwrapping fills it in where that is safe.
                value = charge_text(own[inner], self.budget)
                return f"${{{inner}}}" if "\0" in value or looks_secret(inner, value) else value
            if self._literal:
                return found[0]
            # Gemini leaves what it cannot fill, as in the password `pa$word`.
            if found.lastindex == 2 and inner not in os.environ and not inner.isupper():
                return found[0]
            hide = is_secret_name(key) and found[0] == text
            return charge_text(self._reference(inner, notes, hide), self.budget)

        if "\0" in text:
            raise CannotImportError("its entry holds a NUL")
        return self._pattern.sub(filled, text)

    def secret(self, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z_]\w{0,99}", name, re.A) or looks_secret("", name):
            raise CannotImportError("where its entry should name a variable, it has something else")
        return hole("asked" if self._source.foreign else "shared", name)

    def variable(self, name: str, default: str | None, notes: list[str], hide: bool = False) -> str:
        secret, value = self.secret(name), os.environ.get(name)
        hide = hide or is_secret_name(name)
        if value and not (hide or self._source.foreign or looks_secret(name, value)):
            notes.append(f"${name} is fixed to the value that it has now")
            return value
        if default is None or (value and (hide or not self._source.foreign)):
            return secret
        notes.append(f"${name} is fixed to its default")
        return default

    def _reference(self, inner: str, notes: list[str], hide: bool) -> str:
        if inner.startswith("input:"):
            name = inner.removeprefix("input:")
            default = lookup(self._inputs, name, "default")
            hide = hide or is_secret_name(name) or lookup(self._inputs, name, "password")
            if isinstance(default, str) and "\0" not in default and not hide:
                notes.append(f"the input {name[:40]} is fixed to its default")
                return default
            return hole("asked", name)
        if inner in ("/", "pathSeparator"):
            return "/"
        if not (found := _VARIABLE.fullmatch(inner)):
            raise CannotImportError("it has a ${...} that only its client can fill in")
        if found[1] in ("userHome", "HOME"):
            return os.path.expanduser("~")
        if found[1] in _PROJECT:
            return self._project(notes)
        if found[1] == "workspaceFolderBasename":
            return os.path.basename(self._project(notes))
        return self.variable(found[1], found[2], notes, hide)

    def _project(self, notes: list[str]) -> str:
        if self._source.project:
            return self._source.project
        try:
            notes.append(f"its workspace is fixed to {find_workspace(self._here)}")
        except RefusedError:
            raise CannotImportError(
                "it names the workspace. Import it from within a project"
            ) from None
        return self._here
