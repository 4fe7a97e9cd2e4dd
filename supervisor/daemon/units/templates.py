"""The text of each unit file. No I/O."""

import os
from collections.abc import Mapping

from msgspec import Struct

from supervisor.daemon.units import hardening
from supervisor.daemon.units.layout import GROUP, USER
from supervisor.daemon.units.syntax import assignment, command
from supervisor.egress import certificate_variables, upstream_variables

FORMAT = 1
MARK = "# Written by `plugsup service install`, format "
HEADING = f"{MARK}{FORMAT}. The next install replaces this file.\n"

# Where a user's own plugsup and toolchains keep things.
FOLDERS = ("PLUGSUP_HOME", "PYENV_ROOT", "NVM_DIR", "UV_PYTHON_INSTALL_DIR")
XDG_FOLDERS = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME")
SYSTEM_FOLDERS = {"XDG_CONFIG_HOME": "/etc", "XDG_STATE_HOME": "/var/lib"}

_SERVICE = """\
[Unit]
Description=plugsup: MCP plugins in sandboxes
Requires=plugsup.socket
After=plugsup.socket{after}

[Service]
Type=notify
ExecStart={start}
ExecReload={reload}
SyslogIdentifier=plugsup
{environment}{account}
Restart=always
RestartSec=1
WatchdogSec=30
# Only the daemon gets SIGTERM, so that children can finish their calls.
KillMode=mixed
TimeoutStopSec=60
# Each child has a cgroup, and one that passes its memory cap is killed alone.
Delegate=yes
OOMPolicy=continue
# A core dump would hold secrets.
LimitCORE=0

{hardening}
[Install]
WantedBy={target}
Also=plugsup.socket
"""

_SOCKET = """\
[Unit]
Description=plugsup: the socket for agents

[Socket]
ListenStream={path}
{access}
# A user's dead socket would hide the system's from that user's commands.
RemoveOnStop=yes

[Install]
WantedBy=sockets.target
"""
_SYSTEM_ACCESS = f"SocketMode=0660\nSocketUser={USER}\nSocketGroup={GROUP}"
_USER_ACCESS = "SocketMode=0600\nDirectoryMode=0700"

_ACCOUNT = f"""\
User={USER}
StateDirectory=plugsup plugsup-data
StateDirectoryMode=0700
"""

_SYSUSERS = f"""\
u {USER} - "plugsup daemon" /var/lib/plugsup
g {GROUP} -
"""

# The account owns its config, for `plugsup grant`. To the service it is read-only.
_TMPFILES = f"""\
d /etc/plugsup 0700 {USER} {USER}
d /var/lib/plugsup 0700 {USER} {USER}
"""


class UnitOptions(Struct, frozen=True):
    """What varies between services. `arguments` are passed to `plugsup daemon`."""

    system: bool
    python: str
    arguments: tuple[str, ...]
    environment: Mapping[str, str]
    can_unshare: bool


def unit_environment(environ: Mapping[str, str], system: bool) -> dict[str, str]:
    """The shell's variables that the unit must record, since a service inherits none.

    Anyone can read a unit, so a proxy variable that holds a login is left out.
    """
    path = filter(os.path.isabs, environ.get("PATH", "").split(":"))
    folders = {name: os.path.abspath(environ[name]) for name in FOLDERS if environ.get(name)}
    folders |= {name: environ[name] for name in XDG_FOLDERS if os.path.isabs(environ.get(name, ""))}
    return {
        "PATH": ":".join(dict.fromkeys(path)) or os.defpath,
        **(SYSTEM_FOLDERS if system else folders),
        **{name: value for name, value in upstream_variables(environ).items() if value},
        **certificate_variables(environ),
    }


def render(options: UnitOptions) -> dict[str, str]:
    """Each file's text, by the kinds of `UnitLayout.paths`."""
    plugsup, system = (options.python, "-P", "-m", "supervisor"), options.system
    path = f"{'/run' if system else '%t'}/plugsup/daemon.sock"
    # A plugin's data would lie beside the plugin, where the account cannot write.
    extra = ("--group", GROUP, "--data-dir", "/var/lib/plugsup-data") if system else ()
    user_hardening = hardening.UNSHARED_USER if options.can_unshare else ""
    variables = (assignment(name, value) for name, value in options.environment.items())
    service = _SERVICE.format(
        after=" network.target" if system else "",
        start=f"{command([*plugsup, 'daemon', *extra, *options.arguments])} --socket {path}",
        reload=f"{command([*plugsup, 'reload'])} --socket {path}",
        environment="".join(f"Environment={variable}\n" for variable in variables),
        account=_ACCOUNT if system else "",
        hardening=hardening.ALWAYS + (hardening.SYSTEM if system else user_hardening),
        target="multi-user.target" if system else "default.target",
    )
    socket = _SOCKET.format(path=path, access=_SYSTEM_ACCESS if system else _USER_ACCESS)
    files = {"service": service, "socket": socket}
    if system:
        files |= {"sysusers": _SYSUSERS, "tmpfiles": _TMPFILES}
    return {kind: HEADING + text for kind, text in files.items()}
