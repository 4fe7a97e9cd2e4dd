"""Build bubblewrap's command line, for the namespace tier."""

from supervisor.launch.containment import enclosing_folder
from supervisor.launch.values import LaunchSpec

SHARED_MEMORY_BYTES = 64 * 1024 * 1024
# These are the host's own nodes, which root owns and could chmod. bubblewrap cannot make them
# read-only without also disabling them, so the shim does it.
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")


def arguments(spec: LaunchSpec, seccomp_fd: int, *, as_root: bool) -> list[str]:
    """Return the options that build the sandbox of `spec`.

    They hold no secret, and no variable or command of the plugin's. The shim receives those.
    """
    words = [
        *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts"),
        *("--unshare-cgroup-try", "--hostname", "plugsup", "--die-with-parent"),
        *("--cap-drop", "ALL", "--seccomp", str(seccomp_fd)),
        *("--proc", "/proc", "--dev", "/dev"),
        *("--size", str(SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm"),
        *("--size", str(spec.temp_bytes), "--tmpfs", spec.temp),
    ]
    if not spec.shares_network:
        words.append("--unshare-net")
    if as_root:
        words += ["--cap-add", "CAP_SYS_ADMIN"]  # The shim uses it on DEVICES, then drops it.
    # By descriptor, since a path could be swapped after its check. Outer folders come first.
    mounts = {path: ["--tmpfs"] for path in spec.hidden}
    mounts |= {pinned.path: ["--ro-bind-fd", str(pinned.fd)] for pinned in spec.readable}
    mounts |= {pinned.path: ["--bind-fd", str(pinned.fd)] for pinned in spec.writable}
    for path in sorted(mounts):
        words += [*mounts[path], path]
    mounted = {"/proc", "/dev", *mounts}
    for link, target in spec.links.items():
        if enclosing_folder(link, mounted) in (None, *spec.hidden):
            words += ["--symlink", target, link]
    # Root could write /proc/sys/kernel/core_pattern, even with no capability.
    for path in (*spec.hidden, "/proc", "/dev", "/"):
        words += ["--remount-ro", path]
    return [*words, "--chdir", "/"]
