"""Load a whole plugin, by putting together its components, each of which can fail on its own."""

import os
from collections.abc import Collection, Mapping
from typing import ClassVar, Literal

import attrs

from supervisor.bundle.containment import BadFile, PluginFolder, is_missing, open_folder
from supervisor.bundle.diagnostics import Diagnostic, Rejection, cap_diagnostics, sanitize
from supervisor.bundle.extensions import NAMESPACE, Permissions, parse_extensions, parse_permissions
from supervisor.bundle.filesystem import FileSystem
from supervisor.bundle.flow_files import Flow, load_flows
from supervisor.bundle.limits import DEFAULT_LIMITS, LoadLimits
from supervisor.bundle.manifest import Manifest, load_manifest
from supervisor.bundle.mcp_config import ServerEntry, load_mcp_config
from supervisor.bundle.skills import SkillStore, load_skills
from supervisor.bundle.stdio import StdioServer
from supervisor.bundle.vendors.manifest import VendorManifest, find_vendor_manifest
from supervisor.bundle.vendors.not_run import find_not_run
from supervisor.bundle.vendors.options import declared_options, needed_permissions
from supervisor.bundle.vendors.servers import load_vendor_servers
from supervisor.bundle.vendors.skills import load_vendor_skills


@attrs.frozen
class Plugin:
    """A loaded plugin: the components that loaded, and `diagnostics` for those that didn't.

    `root` is absolute, with symlinks resolved. `declared_servers` counts the entries of a usable
    `mcp.json`, valid or not, so that names derived from it don't change when one entry breaks.

    `layout` is "standard", or the vendor that the plugin was made for. In a vendor's layout,
    `not_run` names by kind the components that only the vendor's own client runs, and `optional`
    names the variables that may be granted but need not be.
    """

    ok: ClassVar[Literal[True]] = True

    root: str
    manifest: Manifest
    skills: SkillStore
    servers: tuple[ServerEntry, ...] = ()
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
        """Whether the manifest declares extensions, and every one of them loaded."""
        declared = self.manifest.extensions.get(NAMESPACE, {}).get("extensions")
        return isinstance(declared, dict) and 0 < len(self.extensions) == len(declared)


def load_agent_plugin(
    fs: FileSystem,
    root: str | os.PathLike[str],
    host_tools: Collection[str] | None = None,
    *,
    limits: LoadLimits = DEFAULT_LIMITS,
) -> Plugin | Rejection:
    """Load the plugin in `root`. Never raises, and starts nothing.

    With `host_tools`, even empty, a flow may only call those tools and the plugin's own servers.
    A vendor's layout is only looked for if there is no `plugin.json`: even a broken one wins.
    """
    path = os.fspath(root)
    folder = open_folder(fs, path, limits)
    if isinstance(folder, BadFile):
        rule = "manifest-missing" if is_missing(folder) else "manifest-unreadable"
        return _reject(Diagnostic("5.1", rule, "plugin.json", f"{path} {folder.reason}."), limits)
    loaded = load_manifest(folder)
    if isinstance(loaded, Diagnostic):
        vendor = find_vendor_manifest(folder) if loaded.rule == "manifest-missing" else None
        if isinstance(vendor, VendorManifest):
            return _load_vendor_plugin(folder, vendor)
        return _reject(vendor or loaded, limits)
    manifest, manifest_diagnostics = loaded
    extensions, extension_diagnostics = parse_extensions(manifest, limits)
    permissions, permission_diagnostics = parse_permissions(manifest)
    skills, skill_diagnostics = load_skills(folder)
    has_placeholders = manifest.extensions.get(NAMESPACE, {}).get("placeholders") is True
    mcp = load_mcp_config(folder, has_placeholders)
    tools = None if host_tools is None else {*host_tools, *(server.name for server in mcp.servers)}
    flows, flow_diagnostics = load_flows(folder, tools)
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
            *cap_diagnostics(manifest_diagnostics, "plugin.json", limits),
            *cap_diagnostics(permission_diagnostics + extension_diagnostics, "plugin.json", limits),
            *cap_diagnostics(skill_diagnostics, "skills", limits),
            *cap_diagnostics(mcp.diagnostics, "mcp.json", limits),
            *cap_diagnostics(flow_diagnostics, "flows", limits),
        ),
    )


def _load_vendor_plugin(folder: PluginFolder, vendor: VendorManifest) -> Plugin:
    manifest, manifest_diagnostics = vendor.to_standard(folder.root)
    options = declared_options(vendor.fields)
    skills, skill_diagnostics = load_vendor_skills(folder, vendor)
    mcp = load_vendor_servers(folder, vendor, options)
    permissions, optional = needed_permissions(mcp.servers, options)
    if not_run := find_not_run(folder, vendor):
        message = f"Only skills and servers are run, not these: {', '.join(not_run)}."
        manifest_diagnostics.append(vendor.warning("component-not-run", message))
    return Plugin(
        root=folder.root,
        manifest=manifest,
        skills=skills,
        servers=mcp.servers,
        declared_servers=mcp.declared,
        permissions=permissions,
        layout=vendor.layout.name,
        not_run=not_run,
        optional=optional,
        diagnostics=(
            *cap_diagnostics(manifest_diagnostics, vendor.origin, folder.limits),
            *cap_diagnostics(skill_diagnostics, "skills", folder.limits),
            *cap_diagnostics(mcp.diagnostics, vendor.origin, folder.limits),
        ),
    )


def _reject(diagnostic: Diagnostic, limits: LoadLimits) -> Rejection:
    return Rejection(**attrs.asdict(sanitize(diagnostic, limits)))
