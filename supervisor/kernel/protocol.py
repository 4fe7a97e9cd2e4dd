"""The names that both sides of the kernel share with MCP.

*Legacy* versions open with `initialize`. *Modern* ones put the version in every request.
"""

from supervisor.version import VERSION

LEGACY_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MODERN_VERSION = "2026-07-28"

META = "io.modelcontextprotocol/"
VERSION_KEY = META + "protocolVersion"
CAPABILITIES_KEY = META + "clientCapabilities"

UNSUPPORTED_VERSION = -32022
# Codes that speak of one connection. From a child they would mislead our own client.
RESERVED_CODES = range(-32099, -32019)

IDENTITY = {"name": "plugsup", "version": VERSION}
MODERN_META = {VERSION_KEY: MODERN_VERSION, CAPABILITIES_KEY: {}, META + "clientInfo": IDENTITY}
