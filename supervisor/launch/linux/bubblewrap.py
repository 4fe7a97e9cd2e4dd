"""The command line of the namespace tier. Pure."""

from collections.abc import Sequence

from supervisor.launch.containment import enclosing_folder, is_within
from supervisor.launch.values import LaunchSpec, PinnedPath

TEMP = "/tmp"
OTHER_TEMP = "/dev/tmp"
SHARED_MEMORY_BYTES = 64 * 1024 * 1024
# These are the host's own nodes, which root owns and could chmod. bubblewrap cannot make them
# read-only without also disabling them.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")


def takes_temp(readable: Sequence[PinnedPath], writable: Sequence[PinnedPath]) -> bool:
    """Whether grants leave no room for a private /tmp, below which Landlock allows writing."""
    paths = [pinned.path for pinned in writable]
    return TEMP in paths or any(is_within(pinned.path, TEMP) for pinned in readable)


def arguments(plan: LaunchSpec, seccomp_fd: int, as_root: bool) -> list[str]:
    """Nothing here is secret or takes effect as the plugin's own: that goes to the shim."""
    words = [
        *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
        *("--unshare-cgroup-try", "--hostname", "plugsup", "--die-with-parent"),
        *("--cap-drop", "ALL", "--seccomp", str(seccomp_fd)),
        *("--proc", "/proc", "--dev", "/dev"),
        *("--size", str(SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm"),
        *("--size", str(plan.temp_bytes), "--tmpfs", plan.temp),
    ]
    if not plan.shares_network:
        words.append("--unshare-net")
    if as_root:
        words += ["--cap-add", "CAP_SYS_ADMIN"]  # For the shim to seal the devices, and then drop.
    # By descriptor, since a path could be swapped after its check. Outer folders come first.
    mounts = {path: ["--tmpfs"] for path in plan.hidden}
    mounts |= {pinned.path: ["--ro-bind-fd", str(pinned.fd)] for pinned in plan.readable}
    mounts |= {pinned.path: ["--bind-fd", str(pinned.fd)] for pinned in plan.writable}
    for path in sorted(mounts):
        words += [*mounts[path], path]
    mounted = {"/proc", "/dev", *mounts}
    for link, target in plan.links.items():
        if enclosing_folder(link, mounted) in (None, *plan.hidden):
            words += ["--symlink", target, link]
    # Root could write /proc/sys/kernel/core_pattern, even with no capability.
    for path in (*plan.hidden, "/proc", "/dev", "/"):
        words += ["--remount-ro", path]
    return [*words, "--chdir", "/"]
