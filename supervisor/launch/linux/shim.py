"""The first program in a child: confine this process, then become the plugin's command.

Run by `python -I -S` with the arguments FD FAMILY... and an empty environment, so that nothing of
the plugin's (LD_PRELOAD, PYTHONPATH) acts before the confinement. On the socket FD it says that it
is there, with a new socket of each FAMILY; reads its order; and reports a failure. A successful
exec closes FD in silence.
If the kernel died meanwhile no order comes, and nothing is left to run as an orphan.
"""

import _socket
import ctypes
import marshal
import os
import resource
import sys

SIGPIPE, SIGXFSZ = 13, 25
PR_SET_SECCOMP, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS = 22, 24, 38
LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 445, 446
MOUNT_SETATTR, MOUNT_ATTR_RDONLY = 442, 1
CAPABILITY_VERSION_3 = 0x20080522

libc = ctypes.CDLL(None, use_errno=True)
word = ctypes.c_ulong


def must(step: str, status: int) -> None:
    if status < 0:
        raise OSError(f"{step}: {os.strerror(ctypes.get_errno())}")


def prctl(option: int, first: int, second: object = None) -> int:
    return int(libc.prctl(option, word(first), second, None, None))


def make_read_only(mount: str) -> None:
    attributes = (ctypes.c_uint64 * 4)(MOUNT_ATTR_RDONLY)
    call = word(MOUNT_SETATTR), ctypes.c_long(-1), mount.encode(), None, attributes, word(32)
    must(f"sealing {mount}", libc.syscall(*call))


def drop_privileges() -> None:
    must("no_new_privs", prctl(PR_SET_NO_NEW_PRIVS, 1))
    for capability in range(64):
        # Only root may do this. With no_new_privs set, exec gives nothing back in any case.
        prctl(PR_CAPBSET_DROP, capability)
    must("capset", libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION_3, 0), bytes(24)))


def allow(ruleset: int, path: str, access: int) -> None:
    rule = bytes(ctypes.c_uint64(access)) + bytes(ctypes.c_int32(os.open(path, os.O_PATH)))
    must("landlock", libc.syscall(word(LANDLOCK_ADD_RULE), word(ruleset), word(1), rule, None))


def load_filter(bpf: bytes) -> None:
    instructions = ctypes.create_string_buffer(bpf)

    class Program(ctypes.Structure):
        _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_void_p))

    program = Program(len(bpf) // 8, ctypes.addressof(instructions))
    must("seccomp", prctl(PR_SET_SECCOMP, 2, ctypes.byref(program)))


def reopen(path: str, identity: tuple[int, int], flags: int) -> int:
    """Open from inside what was checked outside: an outside descriptor would be a way out."""
    fd = os.open(path, flags)
    found = os.fstat(fd)
    if (found.st_dev, found.st_ino) != identity:
        raise OSError(f"{path} was replaced after it was checked")
    return fd


def report_in(control: int, families: tuple[int, ...]) -> None:
    sockets = [_socket.socket(family) for family in families]
    fds = b"".join(bytes(ctypes.c_int(each.fileno())) for each in sockets)
    channel = _socket.socket(fileno=control)
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])
    channel.detach()
    for each in sockets:
        each.close()


def main(control: int, *families: int) -> None:
    report_in(control, families)
    with open(control, "rb", closefd=False) as stream:
        order = marshal.loads(stream.read())
    if order["in_namespace"] and os.getppid() != 1:
        raise OSError("bwrap did not make a PID namespace")
    for mount in order["seal"]:
        make_read_only(mount)
    if order["confine"]:
        drop_privileges()
    if (ruleset := order["ruleset"]) is not None:
        for path, access in order["rules"]:
            allow(ruleset, path, access)
        must("landlock", libc.syscall(word(LANDLOCK_RESTRICT_SELF), word(ruleset), None))
    if order["filter"]:
        load_filter(order["filter"])

    os.dup2(order["stdin"], 0)
    os.dup2(order["stdout"], 1)
    os.set_inheritable(control, False)
    os.closerange(3, control)
    os.closerange(control + 1, order["last_fd"] + 1)
    for ignored_by_python in (SIGPIPE, SIGXFSZ):
        libc.signal(ignored_by_python, None)

    os.fchdir(reopen(order["cwd"], order["cwd_identity"], os.O_PATH))
    program = order["program"]
    if identity := order["program_identity"]:
        fd = reopen(program, identity, os.O_RDONLY | os.O_NONBLOCK)
        # A script has to go by its name, which is how it finds the files beside it.
        if os.read(fd, 2) != b"#!":
            program = fd
    for limit, values in order["rlimits"].items():
        resource.setrlimit(limit, values)
    try:
        os.execve(program, order["argv"], order["env"])
    except OSError as fault:
        raise OSError(f"{order['program']} cannot be run: {fault.strerror}") from None


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except Exception as failure:
        os.write(int(sys.argv[1]), os.fsencode(str(failure)))
        os._exit(126)
