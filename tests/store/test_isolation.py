"""No test sees the home of whoever runs the tests."""

import os
import subprocess
import sys

from tests.support.workbench import PROJECT


def run_probe(environ, *options):
    """Run home_probe.py in a session of its own, and return pytest's summary."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    command.append("tests/store/home_probe.py")
    done = subprocess.run(command, env=environ, cwd=PROJECT, capture_output=True, text=True)
    return done.stdout.splitlines()[-1]


def test_the_users_plugins_folders_keyring_and_daemon_are_out_of_sight(bench):
    home = bench.folder / "canary"
    home.mkdir()
    bench.env["PLUGSUP_HOME"] = str(home / "plugsup")
    assert bench.manage("install", bench.plugin("canary"), "--yes").returncode == 0
    variables = (
        *("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR"),
        *("PLUGSUP_SOCKET", "DBUS_SESSION_BUS_ADDRESS", "CREDENTIALS_DIRECTORY"),
        *("CLAUDE_CONFIG_DIR", "OPENAI_API_KEY", "npm_config_userconfig"),
    )
    environ = os.environ | bench.env | dict.fromkeys(variables, str(home))
    assert run_probe(environ).startswith("4 passed")
    assert run_probe(environ, "--noconftest").startswith("3 failed, 1 passed")
