"""Recognise the paths whose grant would hand over credentials, or the user's account.

These lists serve to warn. They can't be complete, so no protection rests on them.
"""

import os
import re

from supervisor.launch.containment import is_within

_CREDENTIALS = (
    *("~/.ssh", "~/.gnupg", "~/.pki", "~/.password-store", "~/.local/share/keyrings"),
    *("~/.aws", "~/.azure", "~/.config/gcloud", "~/.oci", "~/.kube", "~/.docker", "~/.terraform.d"),
    *("~/.config/gh", "~/.config/glab-cli", "~/.config/op", "~/.config/rclone", "~/.m2"),
    *("~/.netrc", "~/.npmrc", "~/.pypirc", "~/.pgpass", "~/.my.cnf", "~/.git-credentials"),
    *("~/.claude", "~/.claude.json", "~/.codex", "~/.gemini", "~/.cursor", "~/.config/Claude"),
    *("~/.mozilla", "~/.thunderbird", "~/.config/google-chrome", "~/.config/chromium"),
    *("/etc/shadow", "/etc/gshadow", "/etc/ssh", "/etc/ssl/private", "/run/secrets"),
)
_CREDENTIAL_NAME = re.compile(
    r"(?i)^\.env(\..*)?$|^\.(netrc|npmrc|pypirc)$|^id_(rsa|dsa|ecdsa|ed25519)|_history$"
    r"|\.(pem|key|p12|pfx|jks|kdbx|keytab)$|kubeconfig|service.?account"
    r"|(^|[._-])(credentials?|secrets?|tokens?|passwords?|o?auth|cookies|api.?keys?)($|[._-])"
)
# What is run as the user, later and outside the sandbox.
_RUN_LATER = (
    *("~/.profile", "~/.bashrc", "~/.bash_profile", "~/.bash_login", "~/.zshrc", "~/.zshenv"),
    *("~/.zprofile", "~/.config/fish", "~/.gitconfig", "~/.config/git", "~/.config/autostart"),
    *("~/.config/systemd", "~/.local/bin", "~/bin"),
)
_RUNS_COMMANDS = re.compile(
    r"docker|podman|containerd|crio|buildkit|lxd|incus|libvirt|snapd"
    r"|dbus|/bus$|systemd|tmux|/screen/|X11-unix|wayland"
)
_HOLDS_KEYS = re.compile(r"agent|keyring|/ssh")


def warning_for(kind: str, path: str) -> str:
    """Why the user should think twice about granting `path`, or "" if nothing is known."""
    if kind == "unix" and runs_commands(path):
        return "this socket is a way out of the sandbox"
    if kind == "unix":
        return "this socket may lend out your keys" if _HOLDS_KEYS.search(path) else ""
    if _CREDENTIAL_NAME.search(os.path.basename(path)) or _touches(path, _CREDENTIALS):
        return "this may hold credentials"
    if kind == "write" and (_touches(path, _RUN_LATER) or ".git" in path.split("/")):
        return "what is written here may later run as you"
    return ""


def runs_commands(socket: str) -> bool:
    """Whether a Unix socket seems to be that of an engine, a bus or a desktop."""
    return any(map(_RUNS_COMMANDS.search, (socket, os.path.realpath(socket))))


def _touches(path: str, places: tuple[str, ...]) -> bool:
    """Whether `path` lies in one of the places, or holds one that exists."""
    real = os.path.realpath(path)
    for place in map(os.path.expanduser, places):
        for spelling, own in ((place, path), (os.path.realpath(place), real)):
            if is_within(own, spelling) or (is_within(spelling, own) and os.path.lexists(place)):
                return True
    return False
