"""`plugsup import` and `add`, through to a server that answers."""

import json
import shutil
import stat
import sys
import tomllib
from pathlib import Path

import pytest

from supervisor.cli.prepare import terminal_callbacks
from supervisor.importer import jsonc
from supervisor.importer.installing import apply_plans
from supervisor.importer.rewrite import TableEdit, rewrite_file
from supervisor.importer.values import CannotImportError
from supervisor.store import SecretStore, editing, load_config
from tests.importer.samples import TOKEN, USER_FILES, command
from tests.support.registries import Registry
from tests.support.workbench import SUPPORT, write

URL = "https://api.example.com/mcp"
JSON = """{
  // Réglages
  "TABLE": {
    "café": {
      "command": "python3",
      "args": ["-m", "notes", "DOCS"],
      "env": {"A_TOKEN": "SECRET"}
    },
    /* stays */
    "off": {"command": "x", "disabled": true},
  },
  "theme": "crème"
}
"""
TOML = """# Réglages
theme = "crème"

[mcp_servers."café"]
command = "python3"
args = ["-m", "notes", "DOCS"]

[mcp_servers."café".env]
A_TOKEN = "SECRET"

# stays
[mcp_servers.off]
command = "x"
enabled = false
"""


def stored(user):
    store = SecretStore(str(user.bench.state), {})
    return {name: store.find(name) for name in store.locations()}


def test_every_clients_file_is_read_and_rewritten_as_it_was_saved(user):
    originals = {}
    for client, name in USER_FILES.items():
        text = TOML if client == "codex" else JSON
        text = text.replace("TABLE", "servers" if client == "vscode" else "mcpServers")
        text = text.replace("DOCS", str(user.docs)).replace("SECRET", TOKEN).replace("\n", "\r\n")
        file = write(user.home / name, "", 0o640)
        file.write_bytes(text.encode("utf-16" if client == "cursor" else "utf-8-sig"))
        originals[file] = file.read_bytes()

    [planned] = user.imports("--dry-run", "--rewrite", "--yes")["plugins"]
    assert user.bench.manage("import", "--rewrite").returncode == 1
    assert not user.bench.state.exists()
    assert len(planned["from"]) == 6
    assert planned["proposed"] == [["read", str(user.docs)]]

    [untried] = user.imports("--yes", "--rewrite", "--no-trial")["plugins"]
    assert "not tried" in untried["stays"]
    assert {file: file.read_bytes() for file in originals} == originals
    files, _ = user.rewrites()
    assert stored(user) == {"cafe.A_TOKEN": TOKEN}
    assert load_config(None).plugins["cafe"].read == ()
    for each, (file, original) in zip(files, originals.items(), strict=True):
        backup = user.bench.state / each["backup"]
        assert (backup.read_bytes(), stat.S_IMODE(backup.stat().st_mode)) == (original, 0o600)
        content = file.read_bytes()
        assert (content[:2], stat.S_IMODE(file.stat().st_mode)) == (original[:2], 0o640)
        text = content.decode("utf-16" if each["client"] == "cursor" else "utf-8-sig")
        assert all(kept in text for kept in ("Réglages", "stays", "crème"))
        assert text.count("\n") == text.count("\r\n")
        read = tomllib.loads if each["client"] == "codex" else jsonc.loads
        [(key, printed)] = read(each["text"]).items()
        assert read(text)[key].keys() == {"plugsup", "off"}
        assert read(text)[key]["plugsup"] == printed["plugsup"] == each["entry"]
    assert user.imports("--yes", "--rewrite")["plugins"] == []


def test_a_second_import_adds_only_what_is_new_and_overwrites_no_secret(user):
    user.bench.manage("secret", "set", "api.Authorization", input="mine")
    entry = {"url": URL, "headers": {"Authorization": f"Bearer {TOKEN}"}, "includeTools": ["a"]}
    original = user.has(api=entry).read_bytes()
    shown = user.bench.manage("import", "--yes").stdout
    assert "plugsup grant api --host api.example.com" in shown
    assert TOKEN not in shown
    assert (user.home / USER_FILES["cursor"]).read_bytes() == original

    user.has("gemini", api={"httpUrl": URL, "headers": {"Authorization": "Bearer other"}})
    states = [(p["name"], p["state"]) for p in user.imports("--yes", "--grant")["plugins"]]
    assert states == [("api", "present"), ("api-2", "installed")]
    secrets = {"api.Authorization": "mine", "api.Authorization-2": TOKEN}
    assert stored(user) == secrets | {"api-2.Authorization": "other"}
    settings = load_config(None).plugins["api"]
    assert (settings.hosts, settings.tools.allow) == (("api.example.com",), ("a",))
    assert settings.headers == {"server": {"Authorization": "Bearer {{cred:api.Authorization-2}}"}}
    assert [p["proposed"] for p in user.imports()["plugins"]] == [[], []]

    user.cloned(api={"url": f"{URL}/other", "headers": {"A": "${input:Authorization}"}})
    [theirs] = user.imports(".mcp.json", "--dry-run")["plugins"]
    assert (theirs["name"], theirs["unset"]) == ("api-3", ["api-3.Authorization"])


def test_the_paths_that_an_import_has_made_do_not_make_a_server_new(user):
    (user.home / "link").symlink_to(user.docs)
    paths = ["--db-path", user.home / "link/a.db", "--output-dir", f"{user.docs}/out/"]
    user.has(notes=command(["python3", "-m", "notes", *paths]))
    assert len(user.imports("--yes", "--grant")["plugins"][0]["granted"]) == 2
    [again] = user.imports("--yes", "--grant")["plugins"]
    assert (again["name"], again["state"]) == ("notes", "present")


def test_the_config_is_written_once_and_one_failure_costs_only_itself(user, monkeypatch):
    written = []
    write_atomically = editing.write_atomically
    monkeypatch.setattr(
        editing, "write_atomically", lambda *args: written.append(write_atomically(*args))
    )
    user.has(**{f"s{number}": {"url": f"{URL}/{number}"} for number in range(8)})
    assert (len(user.imports("--yes", "--grant")["plugins"]), len(written)) == (8, 1)

    user.has(**{name: {"url": f"{URL}/{name}"} for name in "abc"})
    planner = user.scan().planner
    assert user.bench.manage("add", "b", "--yes", "https://b.example.com/mcp").returncode == 0
    changes = apply_plans(planner, dict.fromkeys("abc", ()), terminal_callbacks())
    assert [each["state"] for each in changes.values()] == ["installed", "failed", "installed"]


def test_add_needs_consent_to_the_registry_of_the_current_folder(user):
    with Registry(user.bench) as registry:
        write(user.project / ".npmrc", f"registry={registry.url}/npm/\n")
        done = user.bench.manage("add", "a", "--yes", "--grant", "--", "npx", "notes")
        assert (done.returncode, f"--allow-source {registry.host}" in done.stderr) == (1, True)
        named = ["--env", f"npm_config_registry={registry.url}/npm/"]
        done = user.bench.manage("add", "b", "--yes", *named, "--", "npx", "notes")
        assert "--allow-source" not in done.stderr
    write(user.project / ".npmrc", f"registry=https://me:{TOKEN}@r.example/\n")
    done = user.bench.manage("add", "c", "--", "npx", "notes")
    assert "names a registry with a login" in done.stderr


def test_an_import_is_in_the_audit_log_and_puts_back_a_changed_tree(user):
    user.has(api={"url": URL})
    user.imports("--yes", "--grant")
    events = [(each["event"], each.get("grants")) for each in user.bench.audit("install", "grant")]
    assert events == [("install", None), ("grant", [["hosts", "api.example.com"]])]
    write(Path(load_config(None).plugins["api"].path, "mcp.json"), "{}")
    assert "`plugsup add` or `import`" in user.bench.manage("check", "api").stdout
    user.imports("--yes")
    assert user.bench.manage("check", "api").returncode == 0


def test_a_rewrite_keeps_what_it_finds_and_refuses_to_lose_a_server(user):
    def rewritten(file):
        [(table, plugins)] = user.scan(file).tables
        return lambda: rewrite_file([TableEdit(table, list(plugins), {"command": "plugsup"})])

    toml = write(user.home / "a.toml", f'[mcp_servers]\na = {{ url = "{URL}" }}\nb = {{}} # b\n')
    rewritten(toml)()
    assert list(tomllib.loads(toml.read_text())["mcp_servers"]) == ["b", "plugsup"]
    assert "# b" in toml.read_text()

    (link := user.home / "link.json").symlink_to(
        user.has(a={"url": URL}, p=command("plugsup serve"))
    )
    rewritten(link)()
    assert link.is_symlink()
    assert list(json.loads(link.read_text())["mcpServers"]) == ["p"]

    with pytest.raises(CannotImportError, match="does not serve the installed"):
        rewritten(user.has(a={"url": URL}, plugsup=command("plugsup serve /some/plugin")))()
    late = rewritten(user.has(a={"url": URL}))
    user.has(a={"url": f"{URL}/2"})
    with pytest.raises(CannotImportError, match="changed meanwhile"):
        late()


def test_imported_and_added_servers_answer_with_their_secrets_and_grants(user, monkeypatch):
    code, bench = user.home / "code/my x", user.bench
    write(code / "pyproject.toml", "")
    shutil.copy(SUPPORT / "puppet.py", code)
    # A venv that is not on the PATH, as `python -m venv` lays it out.
    write(code / ".venv/pyvenv.cfg", f"home = {sys.base_prefix}/bin\n")
    (python := code / ".venv/bin/python").parent.mkdir()
    python.symlink_to(f"{sys.base_prefix}/bin/python3")
    order = json.dumps({"tools": ["run", "drop"]})
    entry = command([python, "-m", "puppet", order], cwd=code, env={"A_TOKEN": TOKEN})
    user.has(local=entry | {"disabledTools": ["drop"]})
    user.imports("--yes", "--grant")
    note = write(user.docs / "note", "hello")
    with Registry(bench, monkeypatch) as registry:
        registry.wheel("demo-server")
        added = bench.manage("add", "demo", "--read", user.docs, "--", "uvx", "demo-server")
    assert added.returncode == 0, added.stderr

    client = bench.serve()
    assert client.text(f"text = open({str(note)!r}).read()", "demo__run") == "hello"
    probe = f"text = str([os.environ['A_TOKEN'], sys.prefix, os.path.exists({str(note)!r})])"
    seen = ["[secret local.A_TOKEN]", str(code / ".venv"), False]
    assert client.text(probe, "local__run") == str(seen)
    assert client.names() == ["demo__run", "local__run"]
    holders = [
        p for p in bench.state.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()
    ]
    assert holders == [bench.state / "secrets.json"]


def test_add_takes_a_url_and_refuses_what_it_cannot_do_safely(user):
    def add(*words):
        done = user.bench.manage("add", *words)
        assert TOKEN not in done.stdout + done.stderr
        return done.returncode, done.stderr

    for words, status, reason in (
        (["My_Name", URL], 2, "The name comes first"),
        (["a", URL, "extra"], 2, "takes no arguments"),
        (["a", "--", "sh", "-c", f"notes --token {TOKEN} | x"], 1, "shell line"),
        (["a", "--", "docker", "run", "image"], 1, "--sandbox none"),
        (["a", "--write", user.home, "--", "npx", "notes"], 1, "home folder"),
        (["a", URL, "--header", f"A: {{{{cred:B}}}} {TOKEN}"], 2, "stored unprotected"),
    ):
        assert (found := add(*words))[0] == status
        assert reason in found[1]
    opaque = f"{URL}/{'0a' * 16}"
    assert [add("a", opaque, "--dry-run", *more)[0] for more in ([], ["--public"])] == [1, 0]
    assert not load_config(None).plugins

    headers = ["--header", f"X-Key: {TOKEN}", "--header", "X-Team: {{cred:TEAM}}"]
    assert add("api", URL, "--grant", *headers)[0] == 0
    assert add("box", "--sandbox", "none", "--env", "A_TOKEN=b", "--", "docker", "run", "x")[0] == 0
    plugins = load_config(None).plugins
    assert plugins["api"].hosts == ("api.example.com",)
    assert plugins["api"].headers["server"] == {
        "X-Key": "{{cred:api.X-Key}}",
        "X-Team": "{{cred:TEAM}}",
    }
    assert (plugins["box"].sandbox, stored(user)["box.A_TOKEN"]) == ("none", "b")


def test_add_proposes_from_variables_and_names_the_config_in_its_advice(user):
    words = ["--config", "a.toml", "--env", "API_HOST=a.example", "--", "node"]
    shown = user.bench.manage("add", "a", "--yes", *words).stdout
    assert "plugsup grant a --host a.example --config a.toml" in shown
