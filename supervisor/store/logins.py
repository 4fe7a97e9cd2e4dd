"""What `plugsup login` obtained, kept like secrets but apart from them, in `logins.json`."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from supervisor.durable import ensure_state_folder, name_digest
from supervisor.launch.folders import INSTALLED_PREFIX
from supervisor.store.secrets import SecretError, SecretStore


class LoginStore:
    """The logins of the plugin at one path. A folder that claims its name gets none of them."""

    def __init__(self, state: str, plugin_path: str) -> None:
        self._state = state
        self._plugin_path = plugin_path
        self._shelf = SecretStore(state, {}, "logins")

    def load(self, server: str) -> str | None:
        if (key := self._key(server)) not in self._shelf.locations():
            return None
        try:
            return self._shelf.find(key)
        except SecretError:
            raise SecretError(
                "its login is in the keyring, which does not give it. Unlock the keyring, or "
                "repeat `plugsup login` with --file"
            ) from None

    def save(self, server: str, login: str, *, in_file: bool | None = None) -> None:
        """Unless told otherwise, a login that is in the file stays there."""
        key = self._key(server)
        if in_file is None:
            in_file = self._shelf.locations().get(key) == "file"
        self._shelf.set(key, login, in_file=in_file)

    def forget(self, server: str) -> bool:
        """Whether there was one."""
        if known := (key := self._key(server)) in self._shelf.locations():
            self._shelf.remove(key)
        return known

    @contextmanager
    def hold(self, server: str) -> Iterator[None]:
        """The right to change a login. Raises BlockingIOError while someone else has it."""
        with open(
            os.path.join(ensure_state_folder(self._state, "locks"), self._key(server)), "a"
        ) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def forget_all(self) -> None:
        """For an installed plugin, whose past servers nobody remembers."""
        for key in self._shelf.locations():
            if key.startswith(f"login-{name_digest(self._plugin_path)}-"):
                self._shelf.remove(key)

    def _key(self, server: str) -> str:
        if self._plugin_path.startswith(INSTALLED_PREFIX):
            return f"login-{name_digest(self._plugin_path)}-{name_digest(ascii(server))}"
        return f"login-{name_digest(ascii((self._plugin_path, server)))}"
