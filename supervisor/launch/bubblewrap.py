"""The command line of the namespace tier. Pure."""

from supervisor.launch.containment import is_within
from supervisor.launch.values import Plan

TEMP = "/tmp"
TEMP_BYTES = 512 * 1024 * 1024
SHARED_MEMORY_BYTES = 64 * 1024 * 1024
# These are the host's own nodes, which root owns and could chmod. bubblewrap cannot make them
# read-only without also disabling them.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")


def arguments(plan: Plan, seccomp_fd: int, as_root: bool) -> list[str]:
    """Nothing here is secret or takes effect as the plugin's own: that goes to the shim."""
    words = [
        *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts"),
        *("--unshare-cgroup-try", "--hostname", "plugsup", "--die-with-parent"),
        *("--cap-drop", "ALL", "--seccomp", str(seccomp_fd)),
        *("--proc", "/proc", "--dev", "/dev"),
        *("--size", str(SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm"),
        *("--size", str(TEMP_BYTES), "--tmpfs", TEMP),
    ]
    if as_root:
        words += ["--cap-add", "CAP_SYS_ADMIN"]  # For the shim to seal the devices, and then drop.
    # By descriptor, since a path could be swapped after its check. Outer folders come first.
    mounts = [(pinned.path, "--ro-bind-fd", pinned.fd) for pinned in plan.readable]
    mounts += [(pinned.path, "--bind-fd", pinned.fd) for pinned in plan.writable]
    for path, option, fd in sorted(mounts):
        words += [option, str(fd), path]
    provided = ["/proc", "/dev", *(path for path, _, _ in mounts)]
    for link, target in plan.links.items():
        if not any(is_within(link, path) for path in provided):
            words += ["--symlink", target, link]
    # Root could write /proc/sys/kernel/core_pattern, even with no capability.
    for path in ("/proc", "/dev", "/"):
        words += ["--remount-ro", path]
    return [*words, "--chdir", "/"]
