"""Bare MCP servers, from other clients' configs or a command line, as generated plugins.

This package owns those clients' locations and formats. It starts no server and reads and writes no
terminal, and no message of its own quotes a value: any of them may be a credential.

    sources > reading   > unwrapping > wrapping     > adopting > outcome > rewriting
              documents                credentials    adoption             own_entry
              env_file                 programs                            jsonc
              references               proposing                           codex_toml
              switches

`survey` takes every source that way. A server that was `typed` joins at `unwrapping`.
"""
