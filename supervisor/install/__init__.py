"""Bring a plugin from a source into the state folder, and take it out again.

This package runs nothing of a plugin's, and asks the user nothing. `staging` reads a `source`
through `git`, `download`, `archive` or `folder`, which all write through `tree`; `ledger` then
makes the result current. `budget` bounds it all, and `generated` is the way in for a folder that
plugsup wrote. The records, and the check at each launch, are the store's.
"""

from supervisor.install.generated import check_name, install_generated
from supervisor.store.installed import InstallError

__all__ = ["InstallError", "check_name", "install_generated"]
