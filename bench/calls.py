"""`make bench`: a tool call through the gateway, beside the same call made directly."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from bench.rig import ECHO_SERVER, Client, make_plugin

TARGET = 6.0
IN_FLIGHT = 32
# The audit log is always on.
CONFIG = """
[plugins.bench]
path = "bench"
pin = true
tools = { allow = ["echo"], ask = ["send_*"], deny = ["delete_*"] }
"""
SECRET = 'secrets = ["BENCH_TOKEN"]'


def latencies(client: Client, tool: str, text: str, count: int) -> list[float]:
    times = []
    for _ in range(count):
        began = time.perf_counter()
        result = client.ask("tools/call", {"name": tool, "arguments": {"text": text}})
        times.append(time.perf_counter() - began)
        if result["content"][0]["text"] != text:
            sys.exit(f"wrong reply: {result}")
    return times


def interleaved(ways: list, text: str, rounds: int, count: int) -> list[list[float]]:
    """The ways take turns, so that a drift of the machine's speed hits them alike."""
    times = [[] for _ in ways]
    for _ in range(rounds):
        for samples, (client, tool) in zip(times, ways, strict=True):
            samples += latencies(client, tool, text, count)
    return times


def throughput(client: Client, tool: str, count: int) -> float:
    began = time.perf_counter()
    for id in range(count + IN_FLIGHT):
        if id >= IN_FLIGHT and client.receive()["result"].get("isError"):
            sys.exit("a call failed")
        if id < count:
            client.send(id, "tools/call", {"name": tool, "arguments": {"text": "hello"}})
    return count / (time.perf_counter() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandbox", default="auto")
    parser.add_argument("--rounds", type=int, default=50, help="of 100 calls each way")
    parser.add_argument("--secret", action="store_true", help="grant one, so that it is masked")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        direct = Client([sys.executable, ECHO_SERVER], scratch)
        make_plugin(scratch / "bench")
        (config := scratch / "bench.toml").write_text(CONFIG + SECRET * options.secret)
        os.environ["BENCH_TOKEN"] = "a dummy value"
        gateway = Client.of_gateway(["--config", config, "--sandbox", options.sandbox], scratch)
        ways = [(direct, "echo"), (gateway, "bench__echo")]
        interleaved(ways, "warm up", 1, 200)
        small = interleaved(ways, "hello", options.rounds, 100)
        memory = psutil.Process(gateway.process.pid).memory_full_info().pss / 2**20
        large = interleaved(ways, "x" * 2**20, options.rounds, 1)
        rates = [throughput(*way, options.rounds * 200) for way in ways]
        for client, _ in ways:
            client.close()
        print(gateway.log.read_text(), end="")
        logs = scratch.glob("state/audit.jsonl*")
        print(
            f"{sum(log.read_bytes().count(b'bench__echo') for log in logs):,} calls were audited."
        )

    rows = {
        "p50 of a call, ms": [statistics.median(each) * 1e3 for each in small],
        "p99 of a call, ms": [statistics.quantiles(each, n=100)[98] * 1e3 for each in small],
        "p50 of 1 MiB each way, ms": [statistics.median(each) * 1e3 for each in large],
        f"1,000 calls a second, {IN_FLIGHT} in flight": [rate / 1e3 for rate in rates],
    }
    print(f"\n{'':36}{'direct':>9}{'plugsup':>9}{'ratio':>8}")
    for name, (alone, through) in rows.items():
        print(f"{name:36}{alone:9.3f}{through:9.3f}{through / alone:7.2f}x")
    print(f"{'kernel memory (PSS), MiB':36}{memory:18.1f}")
    ratio = statistics.median(small[1]) / statistics.median(small[0])
    print(f"\nTarget: p50 at most {TARGET:g}x direct. {'Met' if ratio <= TARGET else 'MISSED'}.")
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
