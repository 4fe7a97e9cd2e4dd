"""The kernel's values and pure rules, which every layer and front may use. Nothing here does I/O.

calls     a caller, a tool, a call and its result
events    events, diagnostics and list changes
restart   the restart policy, as a state machine
names     the names under which tools are published
protocol  MCP's versions, keys and error codes
storage   the interfaces of what `store` keeps for the kernel
"""
