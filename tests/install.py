"""Fill .venv for development. uv takes a fifth of pip's time, so pip installs uv, and uv the rest.

uv reads none of pip's settings. Those that it has too are passed on; any other leaves it to pip.
"""

import ast
import os
import subprocess
import sys

PYTHON = ".venv/bin/python"
INSTALL = "install", "--quiet", "--constraint", "constraints.txt"
PROJECT = "--editable", ".[dev]"
# An index's address may hold a password, which a command line would show to other users.
VARIABLES = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL"}
LISTS = {"find-links", "constraint"}
HARMLESS = {
    *("timeout", "default-timeout", "retries", "cache-dir", "no-cache-dir", "config-file"),
    *("disable-pip-version-check", "root-user-action", "break-system-packages", "progress-bar"),
}
# As pip does, weigh all the indexes alike.
LIKE_PIP = "--no-config", "--system-certs", "--index-strategy", "unsafe-best-match"


def succeeds(*command):
    return subprocess.run(command).returncode == 0


def settings_of(pip):
    """None if there is no such pip."""
    listed = subprocess.run([*pip, "config", "list"], capture_output=True, text=True)
    if listed.returncode:
        return None
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # The last has the last word.
        for key, _, value in (line.partition("=") for line in listed.stdout.splitlines())
        if key.startswith(section)
    }


def with_uv(pip, settings):
    if settings is None or settings.keys() - {*VARIABLES, *LISTS, "cert", *HARMLESS}:
        return False
    os.environ.update({VARIABLES[key]: settings[key] for key in settings.keys() & VARIABLES})
    options = [f"--cert={settings['cert']}"] if "cert" in settings else []
    options += [f"--{key}={each}" for key in LISTS for each in settings.get(key, "").split()]
    uv = ".venv/bin/uv", "pip", *INSTALL, "--python", PYTHON, *LIKE_PIP, *options
    # A link into uv's cache would share its file with every other environment.
    return succeeds(*pip, *INSTALL, "uv") and succeeds(*uv, "--link-mode=copy", *PROJECT, "pip")


if not os.path.exists(PYTHON):  # Made again by another Python, it would be a mixture of the two.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
# To give the environment its own pip takes several seconds. From 22.3 it can work from outside.
pip = sys.executable, "-m", "pip", "--python", PYTHON
if (settings := settings_of(pip)) is None:
    subprocess.run([PYTHON, "-m", "ensurepip"], check=True)
    settings = settings_of(pip := (PYTHON, "-m", "pip"))
if not with_uv(pip, settings):
    sys.exit(not succeeds(*pip, *INSTALL, "--no-compile", *PROJECT, "pip"))
