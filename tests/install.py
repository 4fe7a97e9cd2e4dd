"""Fill .venv for development, with the versions in constraints.txt.

With --lowest, fill .venv/lowest instead, with each dependency at its floor in pyproject.toml.

uv takes a fifth of pip's time, so pip installs uv, and uv the rest. uv reads none of pip's
settings. Those that uv has too are passed on; if there is any other, pip does all the work.
"""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

IS_LOWEST = "--lowest" in sys.argv
VENV = ".venv/lowest" if IS_LOWEST else ".venv"
PYTHON = f"{VENV}/bin/python"
CONSTRAINTS = f"{VENV}/floors.txt" if IS_LOWEST else "constraints.txt"
INSTALL = "install", "--quiet", "--constraint", CONSTRAINTS
# The linters need newer versions of some of our dependencies than we do.
PROJECT = "--editable", ".[test]" if IS_LOWEST else ".[dev]"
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


def pinned_floors():
    """Constraints that turn each `>=` into `==`, so that a floor that can't be installed fails."""
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    floors = (re.match(r"([\w-]+)>=([\d.]+)", line) for group in groups for line in group)
    return "".join(floor.expand(r"\1==\2\n") for floor in floors if floor)


def pip_settings(pip):
    """The settings of the command `pip`, or None if it does not run."""
    listed = subprocess.run([*pip, "config", "list"], capture_output=True, text=True)
    if listed.returncode:
        return None
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # A later section overrides.
        for key, _, value in (line.partition("=") for line in listed.stdout.splitlines())
        if key.startswith(section)
    }


def install_with_uv(pip, settings):
    """Return False if uv failed, or could not follow pip's settings."""
    if settings is None or settings.keys() - {*VARIABLES, *LISTS, "cert", *HARMLESS}:
        return False
    os.environ.update({VARIABLES[key]: settings[key] for key in settings.keys() & VARIABLES})
    options = [f"--cert={settings['cert']}"] if "cert" in settings else []
    options += [f"--{key}={value}" for key in LISTS for value in settings.get(key, "").split()]
    uv = f"{VENV}/bin/uv", "pip", *INSTALL, "--python", PYTHON, *LIKE_PIP, *options
    # A link into uv's cache would share its file with every other environment.
    return succeeds(*pip, *INSTALL, "uv") and succeeds(*uv, "--link-mode=copy", *PROJECT, "pip")


if not os.path.exists(PYTHON):  # Made again by another Python, it would be a mixture of the two.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", VENV], check=True)
if IS_LOWEST:
    Path(CONSTRAINTS).write_text(pinned_floors())
# To give the environment its own pip takes several seconds. From 22.3 it can work from outside.
pip = sys.executable, "-m", "pip", "--python", PYTHON
if (settings := pip_settings(pip)) is None:
    subprocess.run([PYTHON, "-m", "ensurepip"], check=True)
    settings = pip_settings(pip := (PYTHON, "-m", "pip"))
if not install_with_uv(pip, settings):
    sys.exit(not succeeds(*pip, *INSTALL, "--no-compile", *PROJECT, "pip"))
