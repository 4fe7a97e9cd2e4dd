"""`open_kernel`: a kernel made from the store's lineup, and its reload."""

import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

import trio

from supervisor.kernel import (
    Caller,
    ChildStatus,
    Event,
    Kernel,
    Progress,
    Storage,
    Tool,
    ToolResult,
)
from supervisor.kernel.runs.participants import ExtensionError
from supervisor.kernel.runs.registry import HostTool, RegistrationError
from supervisor.settings import Sandbox
from supervisor.store import AuditLog, ConfigError, PathLike, SecretStore
from supervisor.store.desired_state import KernelOptions as KernelOptions
from supervisor.store.desired_state import read_desired_state

__all__ = [
    "Caller",
    "ChildStatus",
    "ConfigError",
    "Event",
    "ExtensionError",
    "HostTool",
    "Kernel",
    "Progress",
    "RegistrationError",
    "Tool",
    "ToolResult",
    "open_kernel",
]


def open_kernel(
    *plugins: PathLike,
    config: PathLike | None = None,
    data_dir: PathLike | None = None,
    sandbox: Sandbox | None = None,
    workspace: PathLike | None = None,
    bundled: Iterable[str] = (),
    without: Iterable[str] = (),
) -> AbstractAsyncContextManager[Kernel]:
    """Run the plugins in these folders, or else the configured ones, for an `async with` in trio.

    A plugin that does not load is left out, and listed by `Kernel.diagnostics` under its folder.
    """
    file, data, where = (p if p is None else os.fspath(p) for p in (config, data_dir, workspace))
    # A Path drops the "./" that tells a folder from an installed plugin's name.
    folders = tuple(each if isinstance(each, str) else os.path.join(".", each) for each in plugins)
    setup = KernelOptions(folders, file, data, sandbox, where, tuple(bundled), tuple(without))
    return assemble(setup).running()


def assemble(setup: KernelOptions) -> Kernel:
    lineup, limits, stale = read_desired_state(setup)
    audit = AuditLog(lineup.paths.state, limits.audit_bytes, limits.audit_files)
    records = Storage(audit, SecretStore(lineup.paths.state, os.environ).find)
    try:
        kernel = Kernel(lineup, limits, records, setup.lazy)
    except OSError as fault:
        raise ConfigError(str(fault)) from None
    audit.on_error = lambda text: kernel.events.emit("notice", message=text)
    for name, diagnostic in stale.items():
        kernel.events.diagnose(name, "", diagnostic)
    return kernel


async def reload(kernel: Kernel, setup: KernelOptions) -> dict[str, str]:
    """Read everything anew. If any of it has gone bad, raise ConfigError and change nothing."""
    lineup, limits, stale = await trio.to_thread.run_sync(read_desired_state, setup)
    running = {member.identity for member in kernel.members.values()}
    for root, fault in lineup.rejected.items():
        if lineup.paths.identity(root) in running:
            raise ConfigError(f"{root}: {fault.origin}: {fault.message}")
    if limits != kernel.limits:
        kernel.events.emit("notice", message="[limits] takes a restart, and stays as it was")
    changes = kernel.change_to(lineup)
    for name, diagnostic in stale.items():
        kernel.events.diagnose(name, "", diagnostic)
    return changes
