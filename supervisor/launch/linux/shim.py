"""The first program in a child: it confines its own process, then becomes the plugin's command.

spawn.py runs it by `python -I -S`, with the arguments FD FAMILY... and an empty environment. So no
variable of the plugin's, such as LD_PRELOAD or PYTHONPATH, acts before the confinement.

On the socket FD it sends a greeting, with a new socket of each FAMILY. It then reads its
instructions. If they trap any calls, it sends that filter's listener. It writes back any error, and
a successful exec closes FD. If plugsup died meanwhile, no instructions come, so nothing is left to
run as an orphan.
"""

import _socket
import ctypes
import marshal
import os
import resource
import sys

SIGPIPE, SIGXFSZ = 13, 25
PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 22, 24, 36, 38
LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 445, 446
MOUNT_SETATTR, MOUNT_ATTR_RDONLY = 442, 1
SECCOMP_SET_MODE_FILTER, SECCOMP_NEW_LISTENER, SECCOMP_WAIT_KILLABLE = 1, 8, 32
CAPABILITY_VERSION_3 = 0x20080522

libc = ctypes.CDLL(None, use_errno=True)
ulong = ctypes.c_ulong


def check(step: str, status: int) -> None:
    """Raise if a libc call failed."""
    if status < 0:
        raise OSError(f"{step}: {os.strerror(ctypes.get_errno())}")


def prctl(option: int, first: int, second: object = None) -> int:
    return int(libc.prctl(option, ulong(first), second, None, None))


def make_read_only(mount: str) -> None:
    attributes = (ctypes.c_uint64 * 4)(MOUNT_ATTR_RDONLY)
    call = ulong(MOUNT_SETATTR), ctypes.c_long(-1), mount.encode(), None, attributes, ulong(32)
    check(f"making {mount} read-only", libc.syscall(*call))


def drop_privileges() -> None:
    check("no_new_privs", prctl(PR_SET_NO_NEW_PRIVS, 1))
    for capability in range(64):
        # Only root may do this. With no_new_privs set, exec gives nothing back in any case.
        prctl(PR_CAPBSET_DROP, capability)
    check("capset", libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), bytes(24)))


def add_landlock_rule(ruleset: int, path: str, access: int) -> None:
    rule = bytes(ctypes.c_uint64(access)) + bytes(ctypes.c_int32(os.open(path, os.O_PATH)))
    check("landlock", libc.syscall(ulong(LANDLOCK_ADD_RULE), ulong(ruleset), ulong(1), rule, None))


def filter_program(bpf: bytes) -> object:
    class FilterProgram(ctypes.Structure):
        """Linux's struct sock_fprog."""

        _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))

    return ctypes.byref(FilterProgram(len(bpf) // 8, bpf))


def trap_calls(control: int, seccomp_call: int, bpf: bytes) -> None:
    """Load a filter that makes some calls wait for plugsup, and send out its listener."""
    # From Linux 5.19 a signal can be kept from restarting a call that plugsup is making.
    for flags in (SECCOMP_NEW_LISTENER | SECCOMP_WAIT_KILLABLE, SECCOMP_NEW_LISTENER):
        call = map(ulong, (seccomp_call, SECCOMP_SET_MODE_FILTER, flags))
        if (listener := libc.syscall(*call, filter_program(bpf))) >= 0:
            break
    check("seccomp notification", listener)
    send_fds(control, [listener])
    os.close(listener)


def reopen(path: str, identity: tuple[int, int], flags: int) -> int:
    """Open a path inside the sandbox, and make sure that it is the file that plugsup checked.

    plugsup cannot pass its own descriptor: one that was opened outside would be a way out.
    """
    fd = os.open(path, flags)
    status = os.fstat(fd)
    if (status.st_dev, status.st_ino) != identity:
        raise OSError(f"{path} was replaced after it was checked")
    return fd


def verify_mount(path: str, identity: tuple[int, int]) -> None:
    """Make sure that a mount by path is of the file that plugsup checked.

    It must also be a mount of its own, or a wrong one could have been moved aside.
    """
    mount_ids = []
    for fd in (reopen(path, identity, os.O_PATH), os.open(os.path.dirname(path), os.O_PATH)):
        with open(f"/proc/self/fdinfo/{fd}", "rb") as info:
            mount_ids += [line for line in info if line.startswith(b"mnt_id:")]
        os.close(fd)
    if len(set(mount_ids)) != 2:
        raise OSError(f"{path} was replaced after it was checked")


def send_fds(control: int, fds: list[int]) -> None:
    packed = b"".join(bytes(ctypes.c_int(fd)) for fd in fds)
    channel = _socket.socket(fileno=control)
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)])
    channel.detach()


def send_greeting(control: int, families: tuple[int, ...]) -> None:
    sockets = [_socket.socket(family) for family in families]
    send_fds(control, [listener.fileno() for listener in sockets])
    for listener in sockets:
        listener.close()


def main(control: int, *families: int) -> None:
    send_greeting(control, families)
    with open(control, "rb", closefd=False) as stream:
        instructions = marshal.loads(stream.read())
    if instructions["in_namespace"] and os.getppid() != 1:
        raise OSError("bwrap did not make a PID namespace")
    for mount, identity in instructions["unverified"].items():
        verify_mount(mount, identity)
    for mount in instructions["read_only_mounts"]:
        make_read_only(mount)
    if instructions["drop_privileges"]:
        drop_privileges()
    if (ruleset := instructions["ruleset"]) is not None:
        for folder, access in instructions["rules"]:
            add_landlock_rule(ruleset, folder, access)
        check("landlock", libc.syscall(ulong(LANDLOCK_RESTRICT_SELF), ulong(ruleset), None))
    if instructions["filter"]:
        check("seccomp", prctl(PR_SET_SECCOMP, 2, filter_program(instructions["filter"])))

    os.dup2(instructions["stdin"], 0)
    os.dup2(instructions["stdout"], 1)
    os.set_inheritable(control, False)
    os.closerange(3, control)
    os.closerange(control + 1, instructions["last_fd"] + 1)
    for ignored_by_python in (SIGPIPE, SIGXFSZ):
        libc.signal(ignored_by_python, None)

    os.fchdir(reopen(instructions["cwd"], instructions["cwd_identity"], os.O_PATH))
    program = path = instructions["argv"][0]
    if identity := instructions["program_identity"]:
        fd = reopen(path, identity, os.O_RDONLY | os.O_NONBLOCK)
        # A script must be run by its path, which is how it finds the files beside it.
        if os.read(fd, 2) != b"#!":
            program = fd
    if instructions["adopts_orphans"]:
        check("subreaper", prctl(PR_SET_CHILD_SUBREAPER, 1))
    if traps := instructions["traps"]:
        trap_calls(control, *traps)
    for limit, values in instructions["rlimits"].items():
        resource.setrlimit(limit, values)
    try:
        os.execve(program, instructions["argv"], instructions["env"])
    except OSError as error:
        raise OSError(f"{path} cannot be run: {error.strerror}") from None


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except Exception as error:
        os.write(int(sys.argv[1]), os.fsencode(str(error)))
        os._exit(126)
