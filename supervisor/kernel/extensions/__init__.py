"""Executable extensions: untrusted programs that take part in runs from a sandboxed child.

An extension is launched, restarted and ejected exactly like a server, and its tools are listed and
called as a server's are. On top of that it is a participant in each run (see the package `runs`).

Processes and runs come and go independently, and one process usually serves many runs. So a run's
participant, the `ExtensionRun`, belongs to no process. Before each message it finds the current
process, and `RunSync` makes sure that this process has had `begin_run` for the run, with the state
that its predecessor last handed over. The answer to `begin_run` says which points it wants.

Every message out is cut down to what the extension's *powers* let it see, and has all secrets
masked. Every answer is limited in size, and cut down to what the powers let it do. An extension
that is down, late or talks nonsense is skipped. A *gate* is the exception: the user has made it
responsible for refusing calls, so when it fails, the call is refused.

Each module imports only those below it:

    pool              the extension's children, and its entry in the registry
    extension_run     its participant in one run; start reading here
    run_sync          tells each new process of that run
    extension_client  the protocol with one process
    services          what it may ask of the kernel within a run
    context           what all of the above share
    powers            what it is shown, and what of its answers counts

The package knows no bundled plugin by name.
"""
