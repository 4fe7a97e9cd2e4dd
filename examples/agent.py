"""An agent with sandboxed tools and the bundled capabilities.

`python examples/agent.py openai:NAME` uses a real model. With no argument a script stands in.
"""

import sys
import tempfile
from pathlib import Path

import trio

from supervisor import open_kernel
from supervisor.agent import Agent, ScriptedModel, resolve_model

NOTES = Path(__file__).parent / "notes"
SCRIPT = [("notes__crash", {}), ("notes__add", {"text": "buy milk"}), "Noted.\nSTATUS: DONE"]


def show(event):
    if event.kind in ("call", "result"):
        print(event.kind, event.source, repr(event.text[:60]))


async def main(data_dir):
    model = resolve_model(sys.argv[1]) if sys.argv[1:] else ScriptedModel(SCRIPT)
    async with open_kernel(NOTES, bundled=["full"], data_dir=data_dir) as kernel:
        agent = Agent(kernel, model, goal="The notes say to buy milk.", on_event=show)
        result = await agent.run("Crash the notes server, then note that I must buy milk.")
    print(result.stop_reason, repr(result.failure or result.final), result.usage)


with tempfile.TemporaryDirectory() as folder:
    trio.run(main, folder)
