"""The values that this package shares with its users."""

from typing import Literal, TypeAlias

from msgspec import Struct

Strength: TypeAlias = Literal["hard", "soft"]


class Isolation(Struct, frozen=True, kw_only=True):
    """The features of a sandbox that decide which caps can be hard.

    has_tmpfs           The child's TMPDIR and /dev/shm are private, in memory, and of fixed size.
    has_user_namespace  It has a user namespace, in which RLIMIT_NPROC counts only its processes.
    """

    has_tmpfs: bool = False
    has_user_namespace: bool = False


class OverQuotaError(Exception):
    """The plugin keeps more on disk than it may, so it is not launched."""
