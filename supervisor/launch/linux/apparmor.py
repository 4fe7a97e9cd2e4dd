"""Tell when AppArmor is what stops bubblewrap, as on Ubuntu 24.04, and how to allow it."""

import os
import re
from contextlib import suppress

RESTRICTION = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"
PROFILE_FILE = "/etc/apparmor.d/plugsup-bwrap"
# AppArmor lets the namespace be made, and refuses what is done in it next, or else it says EACCES.
# A container on such a host shows the same setting, but fails earlier, with EPERM.
_SYMPTOMS = "setting up uid map", "Failed RTM_NEWADDR", "new namespace failed: Permission denied"

REMEDY = (
    "AppArmor denies bwrap a user namespace. These commands allow it one, as other distributions "
    "do, whoever on this machine runs it:"
)


def commands(error: str, bwrap: str) -> tuple[str, ...]:
    """The lines of shell that install a profile for `bwrap`, if AppArmor is the likely cause."""
    path = os.path.realpath(bwrap)
    # Any other character could be a pattern to AppArmor, or end the profile.
    is_plain = re.fullmatch(r"[\w/.+ -]+", path)
    if not (is_plain and any(symptom in error for symptom in _SYMPTOMS) and _is_restricted()):
        return ()
    return (
        f"sudo tee {PROFILE_FILE} >/dev/null <<'EOF'",
        "abi <abi/4.0>,",
        f'profile plugsup-bwrap "{path}" flags=(unconfined) {{',
        "  userns,",
        "}",
        "EOF",
        f"sudo apparmor_parser --replace {PROFILE_FILE}",
    )


def _is_restricted() -> bool:
    with suppress(OSError), open(RESTRICTION, "rb") as setting:
        return setting.read().strip() == b"1"
    return False
