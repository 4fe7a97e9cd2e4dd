"""context.md: the token budget, and the digests of skills."""

import json

from msgspec import Raw

from supervisor import open_kernel
from supervisor.gateway.skills import SkillsExtension
from tests.edges.at_loading import SKILL, lay_out, skill
from tests.edges.edge import MIB, edge


async def entries(bench, files):
    async with open_kernel(lay_out(bench, files)) as kernel:
        return (await SkillsExtension(kernel).answer("skills/list", Raw(b"{}")))["skills"]


async def undigested(bench, files):
    (entry,) = await entries(bench, {SKILL: skill(), **files})
    return "dynamic" if entry["resources"] == "dynamic" else None


@edge(512, "dynamic")
async def test_digested_files(bench, size):
    return await undigested(bench, {f"skills/s/{n}": "x" for n in range(size - 1)})


@edge(16 * MIB, "dynamic")
async def test_digested_bytes(bench, size):
    return await undigested(bench, {"skills/s/large": bytes(size - len(skill()))})


# Each name that is listed counts for 4 KiB too.
@edge(127 * MIB, "left out", past=128 * MIB + 1)
async def test_bytes_read_for_a_list(bench, size):
    files = {f"skills/s{n}/SKILL.md": skill(f"s{n}") for n in range(10)}
    content = bytes(size // 10)
    files |= {f"skills/s{n}/large": content for n in range(10)}
    return None if len(await entries(bench, files)) == 10 else "left out"


@edge(20_000, "deferred")
def test_token_budget(bench, size):
    definition = {"name": "p__run", "inputSchema": {"type": "object"}, "description": ""}
    around = len(json.dumps(definition, separators=",:"))
    bench.plugin(tools=[definition | {"name": "run", "description": "x" * (4 * size - around)}])
    bench.configure(p={})
    return "deferred" if "describe_tool" in bench.serve().names() else None


@edge(19_000, "deferred", past=20_001)
def test_tokens_of_the_list_of_skills(bench, size):
    names = [f"s{n}" for n in range(100)]
    about = "x" * (4 * size // len(names))
    files = {f"skills/{name}/SKILL.md": skill(name, description=about) for name in names}
    return "deferred" if "describe_tool" in bench.serve(lay_out(bench, files)).names() else None
