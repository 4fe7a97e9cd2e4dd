"""Bare MCP servers, from other clients' configs or a command line, as generated plugins.

This package owns those clients' locations and formats. It runs nothing, asks nothing and prints
nothing, and no message of its own quotes a value: any of them may be a credential.

    sources > reading > references > unwrapping > wrapping > adopting > rewriting
                                                  (credentials, programs, proposing)

`survey` takes every source that way. `documents` and `jsonc` read a file, and `switches` finds
what a client says of a server outside its entry.
"""
