"""What a child may use of the host, and holding it to that.

A cap is hard where Linux enforces it (a cgroup, an rlimit, a sized tmpfs), and soft where we
look and then act. Two threads do all of the looking, for any number of children: the patrol reads
/proc, and the survey makes the slow counts. This package launches no child, and knows no plugin.
"""

from supervisor.quota.guard import LimitGuard
from supervisor.quota.limiter import Limiter
from supervisor.quota.sizes import format_size, parse_size
from supervisor.quota.values import OverQuotaError, Strength

__all__ = ["LimitGuard", "Limiter", "OverQuotaError", "Strength", "format_size", "parse_size"]
