"""The limits in plugins.md and vendors.md, and of the validation in flows.md."""

import json

from supervisor.bundle import Diagnostic, DiskFileSystem, MemoryFileSystem, load_agent_plugin
from supervisor.bundle.marketplace import read_marketplace
from tests.agent.flows.sketch import END, flow, say
from tests.edges.edge import KIB, MIB, limit_test, nested, padded
from tests.support.workbench import SCHEMAS

MANIFEST = {"$schema": f"{SCHEMAS}/plugin.schema.json", "name": "p"}
PROGRAM = {"command": "x"}
CLAUDE, SKILL = ".claude-plugin/plugin.json", "skills/s/SKILL.md"


def write_plugin(bench, files):
    root = bench.plugins / "p"
    files = files if CLAUDE in files else {"plugin.json": MANIFEST} | files
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        data = json.dumps(content) if isinstance(content, dict) else content
        (root / path).write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def load(bench, files):
    return load_agent_plugin(DiskFileSystem(), write_plugin(bench, files))


def diagnostics_of(bench, files):
    return "\n".join(diagnostic.message for diagnostic in load(bench, files).diagnostics)


def our_manifest(**members):
    return {"plugin.json": MANIFEST | {"extensions": {"dev.plugsup": members}}}


def servers(names):
    table = {name: {"type": "stdio", **PROGRAM} for name in names}
    return {"$schema": f"{SCHEMAS}/mcp.schema.json", "mcpServers": table}


def skill(name="s", more="", body="", description="d"):
    return f"---\nname: {name}\ndescription: {description}\n{more}---\n{body}"


def flow_with_route(predicate):
    return {"flows/f.flow.json": flow(say("a", ".", routes=[{"when": predicate, "to": END}]))}


def message(outcome):
    return outcome.message if isinstance(outcome, Diagnostic) else None


@limit_test(MIB, "1,048,576")
def test_manifest_bytes(bench, size):
    return diagnostics_of(
        bench, {"plugin.json": padded(size, lambda x: MANIFEST | {"description": x})}
    )


@limit_test(MIB, "1,048,576")
def test_server_file_bytes(bench, size):
    return diagnostics_of(bench, {"mcp.json": json.dumps(servers("s")).ljust(size)})


@limit_test(MIB, "1,048,576")
def test_skill_bytes(bench, size):
    return diagnostics_of(bench, {SKILL: skill().ljust(size)})


@limit_test(MIB, "1,048,576")
def test_flow_bytes(bench, size):
    return diagnostics_of(
        bench, {"flows/f.flow.json": padded(size, lambda x: flow(say("a", "." + x)))}
    )


@limit_test(16 * MIB, "16,777,216")
def test_resource_bytes(bench, size):
    skills = load(bench, {SKILL: skill(), "skills/s/r": bytes(size)}).skills
    return message(skills.load_resource("s", "r"))


@limit_test(200, "200 levels")
def test_json_nesting(bench, size):
    return diagnostics_of(
        bench, {"plugin.json": MANIFEST | {"extensions": {"a.b": {"c": nested(size - 3)}}}}
    )


@limit_test(200, "200 levels")
def test_yaml_nesting(bench, size):
    return diagnostics_of(bench, {SKILL: skill(more=f"metadata:\n  a: {nested(size - 2)}\n")})


@limit_test(400, "too large")
def test_integer_digits(bench, size):
    return diagnostics_of(
        bench, {"plugin.json": MANIFEST | {"extensions": {"a.b": {"c": 10**size - 1}}}}
    )


@limit_test(10_000, "10,000")
def test_folder_entries(bench, size):
    return diagnostics_of(bench, {f"flows/{n}": "" for n in range(size)})


@limit_test(10_000, "10,000")
def test_entries_under_a_skill(bench, size):
    files = {SKILL: skill()} | {f"skills/s/{n}": "" for n in range(size - 1)}
    return message(load(bench, files).skills.list_resources("s"))


@limit_test(2000, "2,000")
def test_skills(bench, size):
    return diagnostics_of(bench, {f"skills/s{n}/SKILL.md": skill(f"s{n}") for n in range(size)})


@limit_test(256, "256")
def test_servers(bench, size):
    return diagnostics_of(bench, {"mcp.json": servers(map(str, range(size)))})


@limit_test(64, "64")
def test_extensions(bench, size):
    return diagnostics_of(bench, our_manifest(extensions={f"e{n}": PROGRAM for n in range(size)}))


@limit_test(256, "256")
def test_flows(bench, size):
    files = {f"flows/{n}.flow.json": flow(say("a", "."), name=str(n)) for n in range(size)}
    return diagnostics_of(bench, files)


@limit_test(64 * KIB, "65,536")
def test_frontmatter_size(bench, size):
    # A mapping, three keys and three values; the stream's and the document's ends count too.
    fixed = len("name: s\ndescription: d\nx: \n") + 32 * (7 + 4)
    return diagnostics_of(bench, {SKILL: skill(more=f"x: {'x' * (size - fixed)}\n")})


@limit_test(64 * MIB, "67,108,864")
def test_all_skill_bytes(bench, size):
    sizes = [MIB] * 63 + [MIB // 2, size - 63 * MIB - MIB // 2]
    files = {
        f"skills/s{n}/SKILL.md": skill(f"s{n}").ljust(length) for n, length in enumerate(sizes)
    }
    return diagnostics_of(bench, files)


@limit_test(4 * MIB, "4,194,304")
def test_all_flow_bytes(bench, size):
    sizes, text = [MIB] * 3 + [MIB // 2, size - 3 * MIB - MIB // 2], json.dumps(flow(say("a", ".")))
    return diagnostics_of(
        bench, {f"flows/{n}.flow.json": text.ljust(s) for n, s in enumerate(sizes)}
    )


@limit_test(500, "1 more ")
def test_diagnostics(bench, size):
    diagnostics = load(bench, {f"skills/s{n}/SKILL.md": "" for n in range(size)}).diagnostics
    return "".join(diagnostic.message for diagnostic in diagnostics[500:])


@limit_test(64, "64")
def test_plugin_name(bench, size):
    return diagnostics_of(bench, {"plugin.json": MANIFEST | {"name": "x" * size}})


@limit_test(256, "256")
def test_server_name(bench, size):
    return diagnostics_of(bench, {"mcp.json": servers(["é" * size])})


@limit_test(64, "64")
def test_skill_name(bench, size):
    return diagnostics_of(bench, {f"skills/{'x' * size}/SKILL.md": skill("x" * size)})


@limit_test(1024, "1,024")
def test_skill_description(bench, size):
    return diagnostics_of(bench, {SKILL: skill(description="é" * size)})


@limit_test(500, "500")
def test_skill_compatibility(bench, size):
    return diagnostics_of(bench, {SKILL: skill(more=f"compatibility: {'é' * size}\n")})


@limit_test(32, "32")
def test_permissions(bench, size):
    return diagnostics_of(bench, our_manifest(permissions={"read": [f"/{n}" for n in range(size)]}))


@limit_test(300, "300")
def test_permission_length(bench, size):
    return diagnostics_of(bench, our_manifest(permissions={"read": ["/".ljust(size, "x")]}))


@limit_test(64, "too many links or folders")
def test_path_steps(bench, size):
    path = "d/" * (size - 3) + "r"
    skills = load(bench, {SKILL: skill(), f"skills/s/{path}": ""}).skills
    return message(skills.load_resource("s", path))


@limit_test(32, "32 deep")
def test_predicate_depth(bench, size):
    predicate = {"op": "exists", "path": "input"}
    for _ in range(size - 1):
        predicate = {"op": "not", "arg": predicate}
    return diagnostics_of(bench, flow_with_route(predicate))


@limit_test(256, "256 predicates")
def test_predicate_parts(bench, size):
    parts = [{"op": "exists", "path": "input"}] * (size - 1)
    return diagnostics_of(bench, flow_with_route({"op": "or", "args": parts}))


@limit_test(16, "16")
def test_vendor_server_sources(bench, size):
    return diagnostics_of(bench, {CLAUDE: {"name": "p", "mcpServers": [{"s": PROGRAM}] * size}})


@limit_test(256, "256")
def test_vendor_references(bench, size):
    server = PROGRAM | {"args": ["${A:-a}"] * size}
    return diagnostics_of(bench, {CLAUDE: {"name": "p", "mcpServers": {"s": server}}})


@limit_test(4096, "asks for A")
def test_vendor_default(bench, size):
    options = {"A": {"type": "string", "required": True, "default": "x" * size}}
    server = PROGRAM | {"args": ["${user_config.A}"]}
    plugin = load(
        bench, {CLAUDE: {"name": "p", "userConfig": options, "mcpServers": {"s": server}}}
    )
    return "".join(f"asks for {name}" for name in plugin.permissions.env)


@limit_test(32 * KIB, "32,768")
def test_vendor_defaults_together(bench, size):
    lengths = {f"A{n}": 4096 for n in range(7)} | {"B": 2048, "C": size - 7 * 4096 - 2048}
    options = {name: {"default": "x" * length} for name, length in lengths.items()}
    server = PROGRAM | {"args": [f"${{user_config.{name}}}" for name in options]}
    manifest = {"name": "p", "userConfig": options, "mcpServers": {"s": server}}
    return diagnostics_of(bench, {CLAUDE: manifest})


@limit_test(MIB, "1,048,576")
def test_vendor_server_files_together(bench, size):
    files = {"a.json": "{}".ljust(MIB // 2), "b.json": "{}".ljust(size - MIB // 2)}
    return diagnostics_of(
        bench, {CLAUDE: {"name": "p", "mcpServers": ["./a.json", "./b.json"]}, **files}
    )


@limit_test(8 * MIB, "8,388,608")
def test_marketplace_bytes(bench, size):
    root = write_plugin(bench, {".claude-plugin/marketplace.json": '{"plugins": []}'.ljust(size)})
    return message(read_marketplace(DiskFileSystem(), root))


@limit_test(10_000, "10,000")
def test_marketplace_entries(bench, size):
    entries = [{"name": f"p{n}", "source": "./"} for n in range(size)]
    root = write_plugin(bench, {".claude-plugin/marketplace.json": {"plugins": entries}})
    return message(read_marketplace(DiskFileSystem(), root))


@limit_test(1024, "cut to 1024")
def test_vendor_skill_description(bench, size):
    plugin = load(bench, {CLAUDE: {"name": "p"}, SKILL: skill(description="x" * size)})
    (length,) = (len(listed.description) for listed in plugin.skills.list())
    return None if length == size else f"cut to {length}"


@limit_test(32, "32 requests")
def test_vendor_requests(bench, size):
    server = PROGRAM | {"args": [f"${{V{n}}}" for n in range(size)]}
    asked = load(bench, {CLAUDE: {"name": "p", "mcpServers": {"s": server}}}).permissions
    return None if (count := len(asked.env + asked.secrets)) == size else f"{count} requests"


@limit_test(600, "cut")
def test_diagnostic_length(bench, size):
    """A diagnostic's origin has the same bound as its message, and can be given any length."""
    root = write_plugin(bench, {})
    name = "x" * (size - len("skills//SKILL.md"))
    files = {"/p/plugin.json": (root / "plugin.json").read_text(), f"/p/skills/{name}/SKILL.md": ""}
    (diagnostic,) = load_agent_plugin(MemoryFileSystem(files), "/p").diagnostics
    return None if diagnostic.origin.endswith("/SKILL.md") else "cut"
