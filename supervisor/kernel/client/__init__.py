"""The MCP client that speaks to one process of a child. It starts and restarts nothing.

mcp_client       the client itself; start reading here
handshake        finds out which era of MCP the child speaks
server_requests  takes the child's questions and log messages to one of plugsup's own clients
permissions      what a child may ask those clients
subscriptions    the child's resource subscriptions
paging           fetches a list of tools, prompts or resources; `catalogue` checks its entries
output           the child's stderr
"""
