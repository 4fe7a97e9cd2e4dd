"""The variables of a daemon that `connect --start` starts, and of the entry that runs the bridge.

That daemon serves every client and project, whichever came first. So the entry carries what must be
the same for all of them, and what belongs to the first client's project is left out.
"""

import os
from collections.abc import Mapping

from supervisor.connect.address import runtime_folder

# Where the config, the state, the socket and the user's toolchains are.
FOLDER_VARIABLES = (
    *("PLUGSUP_HOME", "PLUGSUP_SOCKET", "PYENV_ROOT", "NVM_DIR", "UV_PYTHON_INSTALL_DIR"),
    *(f"XDG_{kind}_HOME" for kind in ("CONFIG", "STATE", "DATA", "CACHE")),
)
# These change with the login or the network, so a client must pass them on, and not store them.
SESSION_VARIABLES = (
    *("DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS"),
    *("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"),
)
# These speak of the client's own folder, or of the systemd service that it runs in.
_CLIENT_VARIABLES = (
    *("PWD", "OLDPWD", "VIRTUAL_ENV", "NOTIFY_SOCKET", "JOURNAL_STREAM", "INVOCATION_ID"),
    *("WATCHDOG_USEC", "WATCHDOG_PID", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"),
)


def entry_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """The variables to write into a client's entry, given those of the user's shell."""
    variables = _folders(environ)
    # Every client must find the same socket, even one that is given no XDG_RUNTIME_DIR.
    if (runtime := runtime_folder(environ)) and runtime != runtime_folder({}):
        variables["XDG_RUNTIME_DIR"] = runtime
    if path := _absolute_entries(environ.get("PATH", "")):
        variables["PLUGSUP_PATH"] = ":".join(path)
    return variables


def daemon_variables(environ: Mapping[str, str], workspace: str | None) -> dict[str, str]:
    """The variables for a daemon, given those of the bridge that starts it."""
    variables = {name: value for name, value in environ.items() if name not in _CLIENT_VARIABLES}
    variables |= _folders(environ)
    recorded = _absolute_entries(environ.get("PLUGSUP_PATH", ""))
    inherited = _absolute_entries(environ.get("PATH", os.defpath))
    path = recorded + [entry for entry in inherited if not _is_in_project(entry, workspace)]
    variables["PATH"] = ":".join(dict.fromkeys(path)) or os.defpath
    if runtime := runtime_folder(environ):
        variables["XDG_RUNTIME_DIR"] = runtime
        if os.path.exists(bus := f"{runtime}/bus"):  # The way to the keyring.
            variables.setdefault("DBUS_SESSION_BUS_ADDRESS", f"unix:path={bus}")
    return variables


def _folders(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: os.path.abspath(environ[name]) for name in FOLDER_VARIABLES if environ.get(name)}


def _absolute_entries(path: str) -> list[str]:
    return list(dict.fromkeys(filter(os.path.isabs, path.split(":"))))


def _is_in_project(folder: str, workspace: str | None) -> bool:
    """Whether a folder lies in the workspace. The home folder, and any above it, is no project."""
    if workspace is None:
        return False
    inside = os.path.join(workspace, "")
    home = os.path.join(os.path.realpath(os.path.expanduser("~")), "")
    return not home.startswith(inside) and f"{os.path.realpath(folder)}/".startswith(inside)
