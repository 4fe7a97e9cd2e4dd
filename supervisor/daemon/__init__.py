"""One long-lived kernel for all of a user's agents.

    systemd    readiness, the watchdog and socket activation
    listener   the socket, and who may come in
    logbook    the kernel's events, for stderr and for `plugsup logs`
    wording    one of them as a line
    door       each connection, from its first line to its end
    control    the operating commands
    life       start, reload, drain
    faults     an expected failure, out of its exception groups

It knows no MCP, which is the gateway's, and prints nothing but its log.
"""
