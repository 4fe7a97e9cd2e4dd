"""Fetch the packages of `npx` and `uvx` commands ahead of time, so that they start offline.

commands.py reads such a command into a `PackageRequest`. preparing.py installs that into the
plugin's `PackageCache`, by way of npm.py or uv.py, and each step runs in a sandbox of its own
(job_runner.py). A fetch has the user's mirrors and logins (mirrors.py), and runs no code of the
packages. Scripts and builds run only with consent, and never see those logins.

At each launch, the `PackageResolver` finds the installation, and a private copy of the plugin's
folder if it was granted one (cache.py).
"""

from supervisor.packages.cache import delete_packages
from supervisor.packages.commands import describe_preparation
from supervisor.packages.origin import PublishedPackage, published_package
from supervisor.packages.resolver import PackageResolver

__all__ = [
    "PackageResolver",
    "PublishedPackage",
    "delete_packages",
    "describe_preparation",
    "published_package",
]
