"""An executable extension, launched and supervised like a server."""

import os
from typing import TYPE_CHECKING

from attrs import evolve

from supervisor.bundle import StdioServer
from supervisor.ipc import Budget
from supervisor.kernel.calls import Caller
from supervisor.kernel.child import Child
from supervisor.kernel.conversation import Conversation, Line
from supervisor.kernel.extensions.dialogue import Dialogue
from supervisor.kernel.extensions.enrolment import Enrolment
from supervisor.kernel.extensions.powers import Powers
from supervisor.kernel.family import Family
from supervisor.kernel.names import prefix_of
from supervisor.kernel.offers import Offers
from supervisor.kernel.records import Member
from supervisor.kernel.registry import Registry
from supervisor.kernel.restart import Cause
from supervisor.kernel.secrets import named_in_text
from supervisor.kernel.surroundings import Surroundings
from supervisor.launch import KIT

if TYPE_CHECKING:
    from supervisor.kernel.extensions.guest import Guest


class ExtensionFamily(Family):
    noun, origin, requests = "extension", "plugin.json", 256

    def __init__(
        self,
        member: Member,
        program: StdioServer,
        around: Surroundings,
        budget: Budget,
        registry: Registry,
        offers: Offers,
    ) -> None:
        super().__init__(*_equipped(member, program), around, budget, offers.update)
        settings = self.settings
        # A stranger's tools are always prefixed.
        prefix = settings.prefix if member.is_bundled else settings.prefix or None
        self.prefix = prefix_of(self.plugin, None, prefix)
        # There are no eras to find out, and a server of its plugin may have the same name.
        self.era, self.key = "legacy", f":{self.name}"
        self.extension = f"{self.plugin}:{self.name}"
        self.powers = Powers(self.plugin, frozenset(settings.powers), settings.gate)
        # How many runs in a row have waited in vain for its answer to `begin_run`.
        self.late_begins = 0
        self.guests: dict[Caller, Guest] = {}
        self.enrolment = Enrolment(self, registry)
        self.offers = offers

    def __str__(self) -> str:
        return f"{self.plugin} (tools of {self.name})"

    def converse(self, line: Line, child: Child) -> Conversation:
        return Dialogue(line, child, self)

    def guests_of(self, child: Child) -> list["Guest"]:
        return [g for caller, g in self.guests.items() if self.scope_of(caller) == child.scope]

    def point_out(self, power: str) -> None:
        option = "--gate" if power == "gate" else f"--power {power}"
        remedy = f"To allow it: plugsup grant {self.member.handle} {option}"
        self.complain("power-missing", f"it is not granted {power!r}, and goes without. {remedy}")

    def offer(self, is_news: bool) -> None:
        self.enrolment.renew()
        super().offer(is_news)

    def withdraw(self) -> None:
        if (self.is_ejected or self._has_one_child) and not self.settings.gate:
            self.enrolment.withdraw()
        super().withdraw()

    def operate(self, cause: Cause) -> None:
        super().operate(cause)
        self.enrolment.renew()


def _equipped(member: Member, program: StdioServer) -> tuple[Member, StdioServer]:
    """With the kit, and without its plugin's secrets."""

    def with_kit(variables: dict[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (variables.get("PYTHONPATH"), KIT)))
        return {**variables, "PYTHONPATH": path}

    settings = member.settings
    env = {key: value for key, value in settings.env.items() if not named_in_text(value)}
    bare = evolve(settings, secrets=(), env=with_kit(env) if "PYTHONPATH" in env else env)
    return evolve(member, settings=bare), evolve(program, env=with_kit(dict(program.env)))
