"""The limits in monitoring.md, and of the watchers in python.md. Each try runs a collector."""

import os
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import trio

from supervisor import open_kernel
from supervisor.telemetry import tracing
from tests.edges.edge import limit_test
from tests.support.workbench import run
from tests.telemetry.test_tracing import notices


def start_collector(status, delay=0):
    """Start a trace collector, and return a list that grows with each of its answers."""
    answered = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            time.sleep(delay)
            answered.append(status)
            self.send_response_only(status)
            self.end_headers()

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    return answered


@limit_test(299, "spans are being lost", past=301)
async def test_seconds_between_notices_of_lost_spans(bench, size):
    from supervisor.telemetry import spans

    answered, now = start_collector(400), 0
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "10"
    spans.time = SimpleNamespace(monotonic=lambda: now)

    async def lose_some():
        answered.clear()
        while len(answered) < 3:
            await run(kernel)
            await trio.sleep(0.03)
        return notices(events)

    async with open_kernel() as kernel:
        with kernel.watch() as events, tracing(kernel):
            assert len(await lose_some()) == 1
            now = size
            return "".join(await lose_some())


@limit_test(1, "left behind", past=3)
async def test_seconds_that_an_exit_waits_for_the_collector(bench, size):
    answered = start_collector(200, size)
    async with open_kernel() as kernel:
        with tracing(kernel):
            await run(kernel)
    return None if answered else "left behind"


async def missed_events(kind, count):
    async with open_kernel() as kernel:
        with kernel.watch() as events:
            for _ in range(count):
                kernel._events.emit(kind)
            lost = count - events.statistics().current_buffer_used
    return f"{lost} missed" if lost else None


@limit_test(1024, "1 missed")
async def test_events_that_a_watcher_is_behind(bench, size):
    return await missed_events("notice", size)


@limit_test(512, "1 missed")
async def test_lines_of_output_that_a_watcher_is_behind(bench, size):
    return await missed_events("output", size)
