"""The MCP client for one process of a child."""
