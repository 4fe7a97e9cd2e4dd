"""The OAuth logins that `plugsup login` obtained, kept like secrets but in `logins.json`."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from supervisor.durable import ensure_state_folder, name_digest
from supervisor.layout import INSTALLED_PREFIX
from supervisor.store.secrets import SecretError, SecretStore


class LoginStore:
    """One plugin's logins, by the name of the remote server.

    They are filed under the plugin's `Config.storage_key`, so that another folder that claims the
    plugin's name gets none of them.
    """

    def __init__(self, state: str, storage_key: str) -> None:
        self._state = state
        self._storage_key = storage_key
        self._store = SecretStore(state, {}, collection="logins")

    def load(self, server: str) -> str | None:
        if (key := self._key(server)) not in self._store.locations():
            return None
        try:
            return self._store.find(key)
        except SecretError:
            raise SecretError(
                "its login is in the keyring, which does not give it. Unlock the keyring, or "
                "repeat `plugsup login` with --file"
            ) from None

    def save(self, server: str, login: str, *, in_file: bool | None = None) -> None:
        """Store a login. With `in_file` unset, a login that is in the file stays in the file."""
        key = self._key(server)
        if in_file is None:
            in_file = self._store.locations().get(key) == "file"
        self._store.set(key, login, in_file=in_file)

    def forget(self, server: str) -> bool:
        """Delete a login, and return whether there was one."""
        key = self._key(server)
        if existed := key in self._store.locations():
            self._store.remove(key)
        return existed

    @contextmanager
    def hold(self, server: str) -> Iterator[None]:
        """Lock a login, to change it. Raises BlockingIOError while another holds the lock."""
        folder = ensure_state_folder(self._state, "locks")
        with open(os.path.join(folder, self._key(server)), "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield

    def forget_all(self) -> None:
        """Delete all logins of an installed plugin, also those of servers that it no longer has."""
        for key in self._store.locations():
            if key.startswith(f"login-{name_digest(self._storage_key)}-"):
                self._store.remove(key)

    def _key(self, server: str) -> str:
        """A login's name in the store. An installed plugin's share a prefix, for `forget_all`."""
        if self._storage_key.startswith(INSTALLED_PREFIX):
            return f"login-{name_digest(self._storage_key)}-{name_digest(ascii(server))}"
        return f"login-{name_digest(ascii((self._storage_key, server)))}"
