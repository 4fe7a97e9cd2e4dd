"""Fetch what `npx` and `uvx` commands ask for ahead of time, so that they start offline.

`commands` reads such a command, and is pure. `preparing` fills the `shelf` by way of `npm` and
`uv`, which run each step in the `workshop` and fetch with the user's `mirrors`, as `npm_settings`
and `uv_settings` find them. A package's own code runs only with `consent`. At a launch, `outfitter`
takes an installation from the shelf, and a private copy from `copies`.
"""

from supervisor.packages.cache import delete_packages
from supervisor.packages.commands import describe_preparation
from supervisor.packages.resolver import PackageResolver

__all__ = ["PackageResolver", "delete_packages", "describe_preparation"]
