"""The limits in limits.md and sharing.md. A try goes barely past a cap, in case the cap fails."""

import os
import resource
from contextlib import ExitStack

from supervisor import Caller, open_kernel
from tests.edges.at_serving import refusal, serve
from tests.edges.edge import KIB, MIB, limit_test


def attempt(bench, code):
    """Run `code` in a child, and pause so that a soft cap has the time to act."""
    return refusal(client := serve(bench), client.call(f"{code}\ntime.sleep(3)"))


@limit_test(960 * MIB, "memory = 1G", past=1040 * MIB)
def test_memory(bench, size):
    # In two processes, each within the try's own cap.
    code = f"is_child = not os.fork()\nheld = b'x' * {size // 2}\n"
    return attempt(bench, code + "if is_child: time.sleep(3), os._exit(0)")


@limit_test(500, "processes", past=513)
def test_processes(bench, size):
    code = f"_thread.stack_size({64 * KIB})\n"
    code += f"for _ in range({size}): _thread.start_new_thread(time.sleep, (5,))"
    error = attempt(bench, code)
    return error and error.replace("can't start new thread", "no more processes")


@limit_test(4096, "Too many open files")
def test_open_files(bench, size):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096:
        raise RuntimeError("raise the hard limit on open files to 4096")
    code = "from resource import *\nsetrlimit(RLIMIT_NOFILE, [getrlimit(RLIMIT_NOFILE)[1]] * 2)\n"
    code += f"held = []\nwhile len(held) < {size - 3}: held.append(open('/dev/null', 'rb', 0))"
    return attempt(bench, f"try: exec({code!r})\nfinally: held.clear()")


@limit_test(512 * MIB, "No space left")
def test_private_tmp(bench, size):
    code = "import tempfile\nwith tempfile.TemporaryFile(dir='/tmp') as file:\n"
    code += f" for at in range(0, {size}, {MIB}): file.write(bytes(min({MIB}, {size} - at)))"
    return attempt(bench, code)


@limit_test(511 * MIB, "temp = 512M", past=513 * MIB)
def test_tmpdir(bench, size):
    file = "os.open(os.environ['TMPDIR'] + '/large', os.O_CREAT | os.O_WRONLY)"
    return attempt(bench, f"os.posix_fallocate({file}, 0, {size})")


@limit_test(4095 * MIB, "disk = 4G", past=4096 * MIB + 1)
def test_disk(bench, size):
    root = bench.plugin()
    bench.claim_data()
    with open(large := bench.data() / "large", "wb") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
            done = bench.run("call", "p__run", '{"code": "time.sleep(3)"}', "--plugin", root)
        finally:
            large.unlink()
    return done.stderr + done.stdout if done.returncode else None


@limit_test(128, "128 children")
async def test_children_of_a_server(bench, size):
    bench.plugin()
    bench.configure(p={"scope": "session"})
    async with open_kernel() as kernel:
        with ExitStack() as sessions:
            for n in range(size):
                sessions.enter_context(kernel.session(caller := Caller(run=str(n))))
                result = await kernel.call_tool("p__run", caller=caller)
    return result.text if result.is_error else None


@limit_test(64 * MIB, "No space left")
def test_shared_memory(bench, size):
    return attempt(bench, f"with open('/dev/shm/x', 'wb') as file: file.write(bytes({size}))")
