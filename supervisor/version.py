"""The release number, read by the build and told to MCP peers."""

VERSION = "0.1.0"
