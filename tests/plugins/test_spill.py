"""The bundled plugin `spill`."""

import json
import re

from supervisor import Caller, open_kernel
from tests.support.crashing import kill_and_await_restart
from tests.support.workbench import run, write

IMAGE = {"type": "image", "mimeType": "image/png", "data": "QUJD" * 500}
LINK = {"type": "resource_link", "uri": "file:///a", "name": "a"}
LONG = "aé€😀" * 200


def configure(bench, options, more=""):
    write(bench.state / "config.toml", f"{more}\n[plugins.spill]\noptions = {{ {options} }}")


def locator_in(text):
    return re.search(r'locator="(\w+)"', text)[1]


def block(text):
    return {"type": "text", "text": text}


async def read_back(kernel, preview, limit=701):
    arguments, pages = {"locator": locator_in(preview), "offset": 0, "limit": limit}, []
    while True:
        heading, _, page = (await kernel.call_tool("read_spill", arguments)).text.partition("\n")
        pages.append(page)
        if heading.endswith("; the end]"):
            return "".join(pages)
        arguments["offset"] = int(re.search(r"next offset (\d+)", heading)[1])


async def test_what_is_stored_and_what_is_left_alone(bench):
    options = 'max_inline_bytes = 600, exclude_tools = ["*__raw"]'
    configure(bench, options, "[limits]\nblob_bytes = 100000")
    async with open_kernel(bench.plugin(tools=["run", "raw"]), bundled=["spill"]) as kernel:

        def give(tool="p__run", **result):
            return run(kernel, f"result = {result!r}", tool)

        preview = (await give(content=[block(LONG)])).text
        notice, head, _, tail = preview.split("\n")
        assert 590 < len(preview.encode()) <= 600
        assert LONG.startswith(head)
        assert LONG.endswith(tail)
        assert notice.startswith(f"[{2000 - len((head + tail).encode())} of this result's 2000 ")
        assert f"offset={len(head.encode())})" in notice
        await kill_and_await_restart(kernel, "spill")
        assert await read_back(kernel, preview) == LONG

        asked = {"locator": locator_in(preview), "limit": 1}
        assert (await kernel.call_tool("read_spill", asked)).text.endswith("offset 3]\naé")
        foreign = await kernel.call_tool("read_spill", asked, caller=Caller("other"))
        assert (foreign.is_error, foreign.text) == (True, "no such blob was found")
        past = await kernel.call_tool("read_spill", {**asked, "offset": 9999})
        assert past.text == "[bytes 2000-2000 of 2000; the end]\n"

        data = {"rows": [LONG]}
        mixed = await give(content=[IMAGE, block("one"), LINK, block(LONG)], structuredContent=data)
        one, link, long, structured, image = (await read_back(kernel, mixed.text)).split("\n")
        assert (one, long) == ("one", LONG)
        assert list(map(json.loads, (link, structured, image))) == [LINK, data, IMAGE]
        for content in ([], [block(json.dumps(data, indent=1))]):
            stored = await give(content=content, structuredContent=data)
            assert json.loads(await read_back(kernel, stored.text)) == data

        for result in (
            {"content": [block("x" * 600)], "structuredContent": {"result": "x" * 600}},
            {"content": [block("a picture"), IMAGE]},
            {"content": [block(LONG)], "isError": True},
        ):
            assert (await give(**result)).data == result
        assert (await give("p__raw", content=[block(LONG)])).text == LONG

        large = locator_in((await run(kernel, "text = 'x' * 9000")).text)
        page = await kernel.call_tool("read_spill", {"locator": large, "limit": 10**6})
        assert page.text == "[bytes 0-8192 of 9000; next offset 8192]\n" + "x" * 8192
        unstored = (await run(kernel, "text = 'x' * 100000")).text
        assert "could not be stored" in unstored
        assert len(unstored) <= 600
