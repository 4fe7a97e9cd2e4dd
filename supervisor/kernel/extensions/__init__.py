"""Runs, and the extensions that take part in them.

    run, runs   one run with its parts; the open runs of a kernel
    parts       the one interface of a part, and a part that lives in this process
    passage     one call's way through the parts
    family      an executable extension, supervised like a server; `enrolment` registers it
    guest       its part in one run, of which `attendance` keeps its processes told
    dialogue    the protocol with one of its processes
    powers      what it is shown, and what of its answer counts
    services    what it may ask for: `blobs`, `errands`, and what the loop provides

It knows no capability by name.
"""
