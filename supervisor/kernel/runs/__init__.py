"""Runs, and the registry of the tools, hooks and extensions that take part in them.

A *run* is one caller's period of work: a client's connection, an agent's task, a `Kernel.session`.
The *registry* says what is loaded now, for all runs. Each run has its own *participants*: one for
each hook, and one for each extension, which holds that extension's state for this run alone.
A *point* is a moment at which participants are asked, such as `before_tool`.

Loading or unloading a plugin only raises the registry's version. A run catches up at its next call,
in `Run.refresh`: it begins the new extensions, and closes those that are gone. For each tool it
then caches a `HookPlan`, which says who wants that tool's calls. Usually nobody does, and the call
goes straight to the tool. Otherwise a `HookChain` takes it past the participants.

    registry      what is loaded, and who owns it
    runs, run     the open runs of a kernel; one run
    participants  the interface of a participant, and the kind that lives in this process
    hook_chain    one call's way through the participants
    blobs         the texts that an extension stores in a run
    nested_calls  the tool calls that an extension makes in a run

The kind of participant that lives in a child process is in the package `extensions`.
"""
