"""Where plugsup's config and state live: in the XDG folders, or both in PLUGSUP_HOME."""

import os

import platformdirs


def config_folder() -> str:
    folder = os.environ.get("PLUGSUP_HOME") or platformdirs.user_config_dir("plugsup")
    return os.path.abspath(folder)


def default_config_path() -> str:
    return os.path.join(config_folder(), "config.toml")


def state_path() -> str:
    return os.path.abspath(os.environ.get("PLUGSUP_HOME") or platformdirs.user_state_dir("plugsup"))


def private_folders() -> tuple[str, ...]:
    """The folders that no child may see.

    These are our config and state folders (the XDG ones even if PLUGSUP_HOME replaces them), and
    those in which systemd and the keyrings keep secrets for us.
    """
    xdg = platformdirs.user_config_dir("plugsup"), platformdirs.user_state_dir("plugsup")
    keyrings = [platformdirs.user_data_dir(name) for name in ("keyrings", "kwalletd")]
    others = filter(os.path.isdir, [os.environ.get("CREDENTIALS_DIRECTORY", ""), *keyrings])
    return tuple(dict.fromkeys(map(os.path.abspath, (config_folder(), *xdg, *others))))


def unit_folders() -> tuple[str, str]:
    """Where `service install` writes systemd units: for a user, and for the system."""
    return os.path.abspath(platformdirs.user_config_dir("systemd/user")), "/etc/systemd/system"
