"""Where config and state live: the XDG folders, or all in PLUGSUP_HOME."""

import os

import platformdirs

from supervisor.launch import Places


def default_config_path() -> str:
    return os.path.join(_config_folder(), "config.toml")


def find_places(data_dir: str | os.PathLike[str] | None = None) -> Places:
    state = os.environ.get("PLUGSUP_HOME") or platformdirs.user_state_dir("plugsup")
    return Places(
        state=os.path.realpath(state),
        private=(os.path.realpath(_config_folder()),),
        data_dir=None if data_dir is None else os.path.realpath(data_dir),
    )


def _config_folder() -> str:
    return os.environ.get("PLUGSUP_HOME") or platformdirs.user_config_dir("plugsup")
