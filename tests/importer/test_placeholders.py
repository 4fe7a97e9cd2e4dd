"""An added server follows the project, may have a secret in its arguments, and is tried."""

import json
import shutil

import pytest

from supervisor import Caller, open_kernel
from supervisor.store import load_config
from tests.importer.samples import TOKEN, command, only_result
from tests.support.workbench import SUPPORT, run, write

PASSWORD = "correct-horse"


@pytest.fixture
def puppet(user):
    """The start of a command that runs a working server."""
    (user.home / "code").mkdir()
    return ["python3", shutil.copy(SUPPORT / "puppet.py", user.home / "code"), "{}"]


@pytest.fixture
def trying(user):
    user.bench.env["PLUGSUP_NO_TRIAL"] = ""


async def test_each_workspace_has_its_own_child_in_its_own_folder(user, puppet):
    options = ["--cwd", "${WORKSPACE}", "--env", "A=${WORKSPACE}:${PLUGIN_DATA}"]
    words = [*puppet, "--root=${WORKSPACE}", "${PLUGIN_DATA}/db"]
    assert user.bench.manage("add", "p", "--grant", *options, "--", *words).returncode == 0
    code = """open("made", "w").close()
text = json.dumps([os.getpid(), os.environ["PLUGIN_DATA"], os.environ["A"], *sys.argv[2:]])"""
    async with open_kernel(workspace=str(user.project)) as kernel:
        for folder in (user.project, user.docs):
            result = await run(kernel, code, caller=Caller("test", workspace=str(folder)))
            _, data, *seen = json.loads(result.text)
            assert seen == [f"{folder}:{data}", f"--root={folder}", f"{data}/db"]
            assert (folder / "made").exists()


@pytest.mark.parametrize("option", ["--dsn", "--auth", "--url"])
def test_a_database_url_with_a_password_may_follow_any_option(user, puppet, option):
    url = f"postgres://me:{PASSWORD}@db.example/shop?sslmode=disable"
    done = user.bench.manage("add", "p", "--grant", "--", *puppet, option, url)
    assert load_config(None).plugins["p"].hosts == ("db.example:5432",)
    assert PASSWORD not in done.stdout + done.stderr


async def test_a_secret_in_an_argument_is_only_in_the_store_and_the_process(user, puppet):
    bench = user.bench
    bench.manage("secret", "set", "MINE", input="my-own-value")
    secrets = [
        f"postgres://me:{PASSWORD}@db.example/shop",
        f"--access-token={TOKEN}",
        "{{cred:MINE}}",
    ]
    done = bench.manage("add", "p", "--grant", "--", *puppet, *secrets)
    assert done.stdout.count("`ps` shows it") == 3
    assert load_config(None).plugins["p"].hosts == ("db.example:5432",)
    async with open_kernel() as kernel:
        backwards = (await run(kernel, "text = ' '.join(sys.argv[2:])[::-1]")).text
        masked = (await run(kernel, "text = ' '.join(sys.argv[2:])")).text
        variables = (await run(kernel, "text = str(os.environ)")).text
    assert backwards[::-1].split() == [*secrets[:2], "my-own-value"]
    assert masked == (
        "postgres://me:[secret p.password]@db.example/shop"
        " --access-token=[secret p.access-token] [secret MINE]"
    )
    assert "[secret" not in variables
    for value in (PASSWORD, TOKEN):
        assert value not in done.stdout + done.stderr
        files = [path for path in bench.state.rglob("*") if path.is_file()]
        assert [path.name for path in files if value.encode() in path.read_bytes()] == [
            "secrets.json"
        ]

    bench.manage("revoke", "p", "--secret", "MINE")
    async with open_kernel() as kernel:
        await run(kernel)
        assert "--argument-secret MINE" in str(kernel.diagnostics()["p"])


@pytest.mark.parametrize(
    ("words", "runs", "moved"),
    [
        ("postgres://me:me@a/me", "{{cred:s.argument}}", ["postgres://me:me@a/me"]),
        (
            f"--key {TOKEN} --key b{TOKEN}",
            "--key {{cred:s.key}} --key {{cred:s.key-2}}",
            [TOKEN, f"b{TOKEN}"],
        ),
        (f"-H X-Token:{TOKEN}", "-H X-Token:{{cred:s.X-Token}}", [TOKEN]),
        ("-k=${A_KEY} short", "-k={{cred:s.A_KEY}} {{cred:s.argument}}", ["short"]),
    ],
)
def test_as_much_of_an_argument_is_moved_as_is_secret(user, words, runs, moved):
    entry = command(f"npx notes {words}", env={"A_KEY": "short"})
    [plan] = user.scan(user.has(s=entry)).planner.plans
    assert plan.with_placeholders(" ".join(plan.wrapper.entry["args"][1:])) == runs
    assert set(plan.wrapper.moved.values()) == {"short", *moved}
    assert "a project's file may not" in only_result(user.scan(user.cloned(s=entry)))


def test_a_clients_reference_to_a_secret_in_an_argument_is_only_proposed(user, puppet):
    user.has(s=command([*puppet, "--token", "${env:MY_TOKEN}"]))
    [report] = user.imports("--yes")["plugins"]
    assert ["argument_secrets", "MY_TOKEN"] in report["proposed"]
    assert load_config(None).plugins["s"].argument_secrets == ()
    user.imports("--yes", "--grant")
    assert load_config(None).plugins["s"].argument_secrets == ("MY_TOKEN",)


def test_add_tries_the_server_and_its_status_stays(user, puppet, trying):
    def add(*words):
        done = user.bench.run("add", "p", "--json", "--grant", *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["trial"]

    assert [add(option, "--", *puppet) for option in ("--dry-run", "--no-trial")] == [None, None]
    [working] = add("--", *puppet)
    assert (working["tools"], working["error"]) == (1, None)
    [failing] = add("--", *puppet[:2], json.dumps({"before": "sys.exit('no licence')"}))
    assert (failing["tools"], "no licence" in failing["error"]) == (None, True)


def test_install_tries_only_what_was_agreed_to(user, trying):
    def install(*words):
        return json.loads(user.bench.run("install", root, "--json", *words).stdout).get("trial")

    root = user.bench.plugin()
    assert install() is None
    assert [server["tools"] for server in install("--yes")] == [1]
    assert install() is None


def test_a_rewrite_leaves_a_server_that_failed_its_trial(user, puppet, trying):
    broken = write(user.home / "code/broken.py", "raise SystemExit('no licence')")
    file = user.has(good=command(puppet), bad=command(["python3", broken]))
    done = user.bench.run("import", "cursor", "--yes", "--grant", "--rewrite")
    assert (done.returncode, "Tried good: it has 1 tool" in done.stdout) == (0, True)
    assert "bad stays in its client, since it did not start" in done.stderr
    assert list(json.loads(file.read_text())["mcpServers"]) == ["plugsup", "bad"]
