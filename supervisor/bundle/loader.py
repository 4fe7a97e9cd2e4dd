"""Put a plugin together from its components, each failing on its own."""

import os
from collections.abc import Collection, Mapping
from typing import ClassVar, Literal

import attrs

from supervisor.bundle.containment import PathFailure, PathFailureCause, PluginFolder, open_folder
from supervisor.bundle.diagnostics import Diagnostic, Rejection, cap_diagnostics, sanitize
from supervisor.bundle.extensions import NAMESPACE, parse_extensions
from supervisor.bundle.filesystem import FileSystem
from supervisor.bundle.flow_files import Flow, load_flows
from supervisor.bundle.limits import LoadLimits
from supervisor.bundle.manifest import Manifest, load_manifest
from supervisor.bundle.mcp_config import load_mcp_config
from supervisor.bundle.permissions import Permissions, parse_permissions
from supervisor.bundle.remote import RemoteServer
from supervisor.bundle.skills import SkillStore, load_skills
from supervisor.bundle.stdio import StdioServer
from supervisor.bundle.vendors import manifest as definition
from supervisor.bundle.vendors import not_run as others
from supervisor.bundle.vendors import options, servers
from supervisor.bundle.vendors import skills as vendor_skills

_DEFAULT_LIMITS = LoadLimits()


@attrs.frozen
class Plugin:
    """What loaded, and `diagnostics` for what didn't.

    `root` is absolute, with symlinks resolved. `declared_servers` counts the entries of a usable
    `mcp.json`, valid or not, so that names derived from it don't change when one entry breaks.

    In a vendor's `layout`, `not_run` names by kind the components that only its own client runs,
    and `optional` the variables that may be granted and need not be.
    """

    ok: ClassVar[Literal[True]] = True

    root: str
    manifest: Manifest
    skills: SkillStore
    servers: tuple[StdioServer | RemoteServer, ...] = ()
    declared_servers: int = 0
    flows: tuple[Flow, ...] = ()
    extensions: tuple[StdioServer, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()
    permissions: Permissions = attrs.field(factory=Permissions)
    layout: str = "standard"
    not_run: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict, hash=False)
    optional: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def has_all_extensions(self) -> bool:
        """Whether it declares some, and none was skipped."""
        declared = self.manifest.extensions.get(NAMESPACE, {}).get("extensions")
        return isinstance(declared, dict) and 0 < len(self.extensions) == len(declared)


def load_agent_plugin(
    fs: FileSystem,
    root: str | os.PathLike[str],
    host_tools: Collection[str] | None = None,
    *,
    limits: LoadLimits = _DEFAULT_LIMITS,
) -> Plugin | Rejection:
    """Load the plugin in `root`. Never raises, and starts nothing.

    With `host_tools`, even empty, a flow may only call those tools and the plugin's own servers.
    """
    path = os.fspath(root)
    folder = open_folder(fs, path)
    if isinstance(folder, PathFailure):
        rule = (
            "manifest-missing"
            if folder.cause is PathFailureCause.MISSING
            else "manifest-unreadable"
        )
        return _rejection(
            Diagnostic("5.1", rule, "plugin.json", f"{path} {folder.reason}."), limits
        )
    loaded = load_manifest(folder, limits)
    if isinstance(loaded, Diagnostic):
        # A root plugin.json wins even when it is broken.
        is_absent = loaded.rule == "manifest-missing"
        found = (is_absent and definition.find_vendor_manifest(folder, limits)) or loaded
        if isinstance(found, Diagnostic):
            return _rejection(found, limits)
        return _adapt(folder, found, limits)
    manifest, about_manifest = loaded
    extensions, about_extensions = parse_extensions(manifest, limits)
    permissions, about_permissions = parse_permissions(manifest)
    skills, about_skills = load_skills(folder, limits)
    mcp, about_mcp = load_mcp_config(folder, limits)
    tools = None if host_tools is None else {*host_tools, *(server.name for server in mcp.servers)}
    flows, about_flows = load_flows(folder, tools, limits)
    return Plugin(
        root=folder.root,
        manifest=manifest,
        skills=skills,
        servers=mcp.servers,
        declared_servers=mcp.declared,
        flows=flows,
        extensions=extensions,
        permissions=permissions,
        diagnostics=(
            *cap_diagnostics(about_manifest, "plugin.json", limits),
            *cap_diagnostics([*about_permissions, *about_extensions], "plugin.json", limits),
            *cap_diagnostics(about_skills, "skills", limits),
            *cap_diagnostics(about_mcp, "mcp.json", limits),
            *cap_diagnostics(about_flows, "flows", limits),
        ),
    )


def _adapt(folder: PluginFolder, defined: definition.VendorManifest, limits: LoadLimits) -> Plugin:
    manifest, about_manifest = definition.standard_manifest(defined, folder.root)
    declared = options.declared_options(defined.fields)
    skills, about_skills = vendor_skills.load_skills(folder, defined, limits)
    mcp, about_mcp = servers.load_servers(folder, defined, declared, limits)
    permissions, optional = options.needed_permissions(mcp.servers, declared)
    if not_run := others.find_not_run(folder, defined):
        message = f"Only skills and servers are run, not these: {', '.join(not_run)}."
        about_manifest.append(defined.warning("component-not-run", message))
    return Plugin(
        root=folder.root,
        manifest=manifest,
        skills=skills,
        servers=mcp.servers,
        declared_servers=mcp.declared,
        permissions=permissions,
        layout=defined.layout.name,
        not_run=not_run,
        optional=optional,
        diagnostics=(
            *cap_diagnostics(about_manifest, defined.origin, limits),
            *cap_diagnostics(about_skills, "skills", limits),
            *cap_diagnostics(about_mcp, defined.origin, limits),
        ),
    )


def _rejection(fault: Diagnostic, limits: LoadLimits) -> Rejection:
    fault = sanitize(fault, limits)
    return Rejection(fault.section, fault.rule, fault.origin, fault.message)
