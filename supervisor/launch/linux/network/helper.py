"""A program that makes sockets in children's network namespaces, and sends them back.

sockets.py runs it by `python -I -S`, with a Unix socket as stdin, and it ends with that socket. A
request has three bytes for each socket: its family, type and protocol. With it come a socket for
the reply, and the user and network namespaces. The reply is the new sockets, or an error.

Launches wait for it, so it imports only what is quick to import.
"""

import _socket
import posix

if hasattr(posix, "setns"):
    join = posix.setns
else:
    import _ctypes  # For Python 3.11. The ctypes package would double this program's time.

    def join(namespace: int) -> None:
        setns = _ctypes.dlsym(_ctypes.dlopen(None), "setns")  # type: ignore[arg-type]
        if _ctypes.call_function(setns, (namespace, 0)):
            raise OSError("the network namespace cannot be joined")


def send_sockets(kinds: bytes, reply: int, namespaces: list[int]) -> None:
    for namespace in namespaces:
        join(namespace)
    sockets = [_socket.socket(*kinds[start : start + 3]) for start in range(0, len(kinds), 3)]
    fds = memoryview(bytearray(4 * len(sockets))).cast("i")
    for index, made in enumerate(sockets):
        fds[index] = made.fileno()
    channel = _socket.socket(fileno=posix.dup(reply))
    channel.sendmsg([b"\0"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])


def serve_request(requests: _socket.socket) -> None:
    """Serve it in a fork, since there is no way back out of a user namespace."""
    kinds, ancillary, _, _ = requests.recvmsg(4096, 4096)
    if not kinds:
        posix._exit(0)
    [(_, _, fds)] = ancillary
    reply, *namespaces = memoryview(fds).cast("i")
    if not posix.fork():
        try:
            send_sockets(kinds, reply, namespaces)
        except OSError as error:
            posix.write(reply, str(error).encode())
        finally:
            posix._exit(0)
    for fd in (reply, *namespaces):
        posix.close(fd)
    posix.wait()


if __name__ == "__main__":
    stdin = _socket.socket(fileno=0)
    while True:
        serve_request(stdin)
