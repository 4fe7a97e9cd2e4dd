"""A program that joins a child's network namespace, makes sockets there, and sends them back.

sockets.py runs it by `python -I -S`, with a Unix socket as stdin. It receives the user and network
namespaces, with three bytes for each socket: its family, type and protocol. Its reply is the
sockets, or an error. It runs at every launch, so it imports only what is quick to import.
"""

import _socket
import posix


def join(namespace: int) -> None:
    if hasattr(posix, "setns"):
        posix.setns(namespace)
        return
    import _ctypes  # For Python 3.11. The ctypes package would double this program's time.

    setns = _ctypes.dlsym(_ctypes.dlopen(None), "setns")  # type: ignore[arg-type]
    if _ctypes.call_function(setns, (namespace, 0)):
        raise OSError("the network namespace cannot be joined")


def main(channel: _socket.socket) -> None:
    kinds, [(_, _, namespaces)], _, _ = channel.recvmsg(4096, 4096)
    for namespace in memoryview(namespaces).cast("i"):
        join(namespace)
    sockets = [_socket.socket(*kinds[start : start + 3]) for start in range(0, len(kinds), 3)]
    fds = memoryview(bytearray(4 * len(sockets))).cast("i")
    for index, made in enumerate(sockets):
        fds[index] = made.fileno()
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])


if __name__ == "__main__":
    try:
        main(_socket.socket(fileno=posix.dup(0)))
    except Exception as error:
        posix.write(0, str(error).encode())
    posix._exit(0)
