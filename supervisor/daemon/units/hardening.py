"""The directives that restrict the service.

Children inherit all of them, so they must leave the daemon able to build sandboxes.
docs/service.md gives the reason for each directive that is left out.
"""

import subprocess

ALWAYS = """\
NoNewPrivileges=yes
LockPersonality=yes
RestrictRealtime=yes
KeyringMode=private
RestrictNamespaces=user mnt pid net ipc uts cgroup
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallArchitectures=native
SystemCallErrorNumber=EPERM
SystemCallFilter=@system-service @mount @pkey
SystemCallFilter=~@privileged @resources
SystemCallFilter=@chown capset pivot_root sethostname seccomp
SystemCallFilter=landlock_create_ruleset landlock_add_rule landlock_restrict_self
"""

_PRIVILEGED = """\
CapabilityBoundingSet=
PrivateDevices=yes
PrivateMounts=yes
ProtectClock=yes
ProtectKernelModules=yes
"""

# A user's systemd can do these only in a user namespace. Projects may be anywhere, /tmp included.
UNSHARED_USER = f"""\
PrivateUsers=yes
{_PRIVILEGED}ProtectSystem=full
"""

# No PrivateUsers, under which every client would be `nobody`.
SYSTEM = f"""\
{_PRIVILEGED}PrivateTmp=yes
ProtectProc=invisible
RemoveIPC=yes
ProtectSystem=strict
ReadWritePaths=-/home -/srv
"""


def can_unshare() -> bool:
    """Whether this user may mount in a user namespace. If not, UNSHARED_USER would never start."""
    trial = ["unshare", "--user", "--map-root-user", "--mount", "true"]
    try:
        env = {"PATH": "/usr/bin:/bin"}
        return subprocess.run(trial, env=env, capture_output=True, timeout=10).returncode == 0
    except (OSError, subprocess.TimeoutExpired):
        return False
