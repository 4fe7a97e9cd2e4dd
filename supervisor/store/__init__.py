"""What the user has stored: config and grants, secrets, pins and the audit log.

    config      reads the file, by `structure` and `entries`; `editing` and `arrays` change it
    grants      a plugin's rights, one by one; `accounts` has its remote servers, for a login
    requests    what a plugin asks for and lacks; `judging` refuses a grant that can't be kept
    installed   the records of installed plugins, whose trees `seal` checks
    bundled     the plugins and presets that ship with plugsup
    locations   our own folders; `places` is all that a launch must know of them
    lineup      from all of these, the plugins that a kernel is to run

`secrets`, `logins`, `tokens`, `pins`, `cache` and `audit` each keep one kind of file.

It hands the kernel plain values, and the few ways to look up or record that the kernel names.
"""

from supervisor.store.audit import AuditLog, read_audit
from supervisor.store.config import Config, ConfigError, load_config, read_config
from supervisor.store.host_paths import PathLike, find_host_paths
from supervisor.store.locations import default_config_path, state_path
from supervisor.store.pins import PinFiles
from supervisor.store.requested import ungranted
from supervisor.store.secrets import SecretError, SecretStore

__all__ = [
    "AuditLog",
    "Config",
    "ConfigError",
    "PathLike",
    "PinFiles",
    "SecretError",
    "SecretStore",
    "default_config_path",
    "find_host_paths",
    "load_config",
    "read_audit",
    "read_config",
    "state_path",
    "ungranted",
]
