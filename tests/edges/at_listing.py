"""The limits in context.md, of skill digests in mcp.md, and of the names and the cache of tools."""

import json

from supervisor import DiskFileSystem, load_agent_plugin, open_kernel
from supervisor.gateway.skills import SkillsExtension
from supervisor.settings import PluginSettings
from supervisor.store.list_cache import list_fingerprint
from tests.edges.at_loading import SKILL, skill, write_plugin
from tests.edges.edge import MIB, limit_test
from tests.support.client import text_of


async def entries(bench, files):
    async with open_kernel(write_plugin(bench, files)) as kernel:
        return (await SkillsExtension(kernel).page(None))["skills"]


async def lacks_digest(bench, files):
    (entry,) = await entries(bench, {SKILL: skill(), **files})
    return "dynamic" if entry["resources"] == "dynamic" else None


@limit_test(512, "dynamic")
async def test_digested_files(bench, size):
    return await lacks_digest(bench, {f"skills/s/{n}": "x" for n in range(size - 1)})


@limit_test(16 * MIB, "dynamic")
async def test_digested_bytes(bench, size):
    return await lacks_digest(bench, {"skills/s/large": bytes(size - len(skill()))})


# Each name that is listed counts for 4 KiB too.
@limit_test(127 * MIB, "left out", past=128 * MIB + 1)
async def test_bytes_read_for_a_list(bench, size):
    files = {f"skills/s{n}/SKILL.md": skill(f"s{n}") for n in range(10)}
    content = bytes(size // 10)
    files |= {f"skills/s{n}/large": content for n in range(10)}
    return None if len(await entries(bench, files)) == 10 else "left out"


@limit_test(20_000, "deferred")
def test_token_budget(bench, size):
    definition = {"name": "p__run", "inputSchema": {"type": "object"}, "description": ""}
    around = len(json.dumps(definition, separators=",:"))
    bench.plugin(tools=[definition | {"name": "run", "description": "x" * (4 * size - around)}])
    bench.configure(p={})
    return "deferred" if "describe_tool" in bench.serve().names() else None


@limit_test(19_000, "deferred", past=20_001)
def test_tokens_of_the_list_of_skills(bench, size):
    names = [f"s{n}" for n in range(100)]
    about = "x" * (4 * size // len(names))
    files = {f"skills/{name}/SKILL.md": skill(name, description=about) for name in names}
    return (
        "deferred" if "describe_tool" in bench.serve(write_plugin(bench, files)).names() else None
    )


def tool_search(bench, description):
    bench.plugin(tools=[{"name": "t", "inputSchema": {}, "description": description}])
    bench.configure('[gateway]\ntools = "search"', p={})
    client = bench.serve()
    return lambda query: text_of(
        client.ask("tools/call", name="search_tools", arguments={"query": query})
    )


@limit_test(8, "No tool matches")
def test_words_of_a_search(bench, size):
    text = tool_search(bench, "needle")(" ".join([*(f"w{n}" for n in range(size - 1)), "needle"]))
    return None if "p__t" in text else text


@limit_test(1000, "No tool matches")
def test_characters_searched(bench, size):
    return None if "p__t" in (text := tool_search(bench, "needle".rjust(size))("needle")) else text


@limit_test(120, "cut")
def test_characters_of_a_summary(bench, size):
    return None if "x" * size in tool_search(bench, "x" * size)("") else "cut"


@limit_test(50, "p__xxx")
def test_tool_name(bench, size):
    (name,) = bench.serve(bench.plugin(tools=["x" * (size - 3)])).names()
    assert len(name) == 50
    return None if name.endswith("x" * 40) else name


@limit_test(2000, "unnoticed")
def test_files_that_the_cache_watches(bench, size):
    # The folder counts, and what is in it comes last.
    root = write_plugin(bench, {"z/last": "a"} | {str(n): "" for n in range(size - 3)})
    plugin = load_agent_plugin(DiskFileSystem(), str(root))
    inputs = plugin, PluginSettings(), str(bench.state), str(root)
    before = list_fingerprint(*inputs)
    (root / "z/last").write_text("changed")
    return "unnoticed" if list_fingerprint(*inputs) == before else None
