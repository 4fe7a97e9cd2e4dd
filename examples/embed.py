"""Embed the kernel: list tools, call them, and watch a child recover."""

import tempfile
from pathlib import Path

import trio

from supervisor import open_kernel


async def main(data_dir):
    async with open_kernel(Path(__file__).parent / "notes", data_dir=data_dir) as kernel:
        print([tool.name for tool in await kernel.list_tools(wait=60)])
        with kernel.watch() as events:
            crashed = await kernel.call_tool("notes__crash")
            print(crashed.is_error, crashed.text)
            async for event in events:
                print(event)
                if event.kind == "running":
                    break
        print((await kernel.call_tool("notes__add", {"text": "still here"})).text)


with tempfile.TemporaryDirectory() as folder:
    trio.run(main, folder)
