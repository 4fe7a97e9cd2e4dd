import pytest

from supervisor import ConfigError, open_kernel
from supervisor.kernel import PluginSettings, RestartPolicy
from supervisor.store import read_config

TEXT = 'version = 1\n[restart]\nwindow = 1.5\n[plugins.notes]\npath = "./mes nötes"\nprefix = ""\n'


@pytest.mark.parametrize("saved", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n")])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "config.toml").write_bytes(saved.encode())
    config = read_config(path)
    assert config.restart == RestartPolicy(window=1.5)
    assert config.plugins == {"notes": PluginSettings(str(tmp_path / "mes nötes"), prefix="")}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[restart]\nmax_crash = 1", "restart: unknown key max_crash"),
        (b"[plugins.a]\npath = 'a'\nhosts = []", "plugins.a: unknown key hosts"),
        (b"[restart]\nwindow = '60'", "restart.window: expected a number above 0, not '60'"),
        (b"[restart]\nwindow = nan", "restart.window: expected a number above 0"),
        (b"[restart]\nmax_crashes = true", "expected a whole number above 0, not True"),
        (b"[limits]\nnesting = 501", "at most 500"),
        (b"[plugins.a]\npath = 7", "plugins.a.path: expected a string"),
        (b"[plugins.a]\npath = 'a'\nsandbox = 'off'", "expected one of auto, namespace"),
        (b"[plugins.a]\npath = 'a'\nprefix = 'a b'", "plugins.a.prefix may hold"),
        (b"[plugins.a]", "plugins.a needs a path"),
        (b"restart = 1", "restart: expected a table"),
        (b"plugins = 'a'", "plugins: expected a table"),
        (b"version = 2", "A newer plugsup"),
        (b"a = ", "Invalid value"),
        ("a = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, content, message):
    (path := tmp_path / "config.toml").write_bytes(content)
    with pytest.raises(ConfigError) as raised:
        read_config(path)
    assert str(raised.value).startswith(f"{path}: ")
    assert message in str(raised.value)


async def test_settings_belong_to_a_path_and_not_to_whoever_claims_its_name(bench):
    bench.configure(p={"sandbox": "none"})
    tiers = []
    for root in (bench.plugin(), bench.plugin(folder=bench.folder / "elsewhere/p")):
        async with open_kernel(root) as kernel:
            await kernel.list_tools(wait=60)
            tiers.append(kernel.status()[0].sandbox)
    assert tiers[0] == "none"
    assert tiers[1] in ("namespace", "landlock")


def test_a_misspelt_sandbox_is_refused_rather_than_guessed(bench):
    with pytest.raises(ConfigError, match="sandbox must be one of"):
        open_kernel(bench.plugin(), sandbox="off")
