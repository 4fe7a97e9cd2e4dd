"""Where config and state live: the XDG folders, or all in PLUGSUP_HOME."""

import os

import platformdirs


def config_folder() -> str:
    folder = os.environ.get("PLUGSUP_HOME") or platformdirs.user_config_dir("plugsup")
    return os.path.abspath(folder)


def default_config_path() -> str:
    return os.path.join(config_folder(), "config.toml")


def state_path() -> str:
    return os.path.abspath(os.environ.get("PLUGSUP_HOME") or platformdirs.user_state_dir("plugsup"))


def secret_folders() -> list[str]:
    """Where others keep our secrets for us."""
    keyrings = [platformdirs.user_data_dir(name) for name in ("keyrings", "kwalletd")]
    folders = [os.environ.get("CREDENTIALS_DIRECTORY", ""), *keyrings]
    return [os.path.abspath(folder) for folder in folders if os.path.isdir(folder)]
