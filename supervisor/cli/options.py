"""What commands share: options, which plugin is meant, and the user's consent."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import click

from supervisor.cli.printing import require_linux, warn

if TYPE_CHECKING:
    from supervisor.store import Config

CommandFunction = TypeVar("CommandFunction", bound=Callable[..., int])

TIERS = click.Choice(["auto", "namespace", "landlock", "none"])

config_option = click.option("--config", metavar="FILE", help="Use this config file.")
yes_option = click.option("--yes", is_flag=True, help="Accept what is shown without being asked.")


@contextmanager
def expected_errors() -> Iterator[None]:
    """Report the store's and the fence's refusals as the command's own."""
    require_linux()
    from supervisor.launch import RefusedError
    from supervisor.store import ConfigError, SecretError
    from supervisor.store.installed import InstallError

    try:
        yield
    except (ConfigError, SecretError, RefusedError, InstallError) as fault:
        raise click.ClickException(str(fault)) from None


def find_plugin_root(plugin: str, config: "Config") -> str:
    """An entry of the config if it is named so, and else a folder."""
    if plugin in config.plugins and "/" not in plugin:
        return os.path.realpath(config.plugins[plugin].path or "")
    if (root := config.resolve_folder(plugin)) != plugin:
        return root
    if plugin in config.damaged:
        raise click.ClickException(config.damaged[plugin])
    if os.path.isdir(plugin) or os.path.realpath(plugin) in config.key_by_root:
        return os.path.realpath(plugin)
    from supervisor.store.bundled import bundled_names, bundled_root

    if plugin in bundled_names():
        return bundled_root(plugin)
    if plugin in config.uninstalled:
        raise click.ClickException(f"{plugin} is not installed, and its entry has no path")
    raise click.ClickException(f"{plugin} is neither an entry of {config.file} nor a folder")


def require_consent(question: str, yes: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise click.ClickException("nothing was changed. To accept the above, add --yes")
    if not yes and not click.confirm(question, err=True):
        raise click.ClickException("nothing was changed")


def audit_decision(config: "Config", event: str, root: str, **facts: object) -> None:
    """Put the user's decision in the audit log."""
    from supervisor.store import AuditLog, state_path

    audit = AuditLog(state_path(), config.limits.audit_bytes, config.limits.audit_files)
    audit.on_error = warn
    audit(event, config.key_by_root.get(root, os.path.basename(root)), root=root, **facts)
    audit.close()
