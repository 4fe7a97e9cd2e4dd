"""The user's config file, and where our folders are. It hands the kernel plain values."""

from supervisor.store.config import Config, ConfigError, read_config
from supervisor.store.locations import default_config_path, find_places

__all__ = ["Config", "ConfigError", "default_config_path", "find_places", "read_config"]
