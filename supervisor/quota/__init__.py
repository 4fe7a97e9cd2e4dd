"""Resource limits for children: memory, processes, CPU, open files, temp space and disk space.

A cap is hard where Linux enforces it, by a cgroup, an rlimit or a sized tmpfs. It is soft where
plugsup measures the child, and kills or pauses it afterwards. docs/limits.md says which is which.

A kernel has one `Limiter`, which gives each launch a `LimitGuard`. The guard sets the hard caps,
and makes a `LimitWatch` for the soft ones. Two threads serve the watches of any number of
children: the `ProcessMonitor` reads /proc, and the `DiskMonitor` counts files, which is slow.

This package launches no child, and knows no plugin. Only the size functions are exported here, so
that reading the config does not load trio.
"""

from supervisor.quota.sizes import format_size, parse_size

__all__ = ["format_size", "parse_size"]
