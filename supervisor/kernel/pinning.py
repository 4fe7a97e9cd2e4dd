"""Withhold a server's tools that are not as the user last trusted them."""

import trio

from supervisor.kernel.catalogue import Catalogue
from supervisor.kernel.records import Member

# How often a server with withheld tools looks whether they have been trusted.
POLL_SECONDS = 1.0


class Pinning:
    def __init__(self, member: Member, server: str, is_on: bool) -> None:
        # By their offered names.
        self.withheld: frozenset[str] = frozenset()
        self.reason = ""
        self._member = member
        self._server = server
        self._is_on = is_on
        self._version: object = None

    async def review(self, catalogue: Catalogue) -> tuple[frozenset[str], str]:
        """What to withhold, and why. The caller adopts it together with the catalogue."""
        if not self._is_on:
            return frozenset(), ""
        return await trio.to_thread.run_sync(self._review, catalogue)

    async def await_trust(self) -> None:
        """Return when the pins have changed, if anything is withheld."""
        if not self.withheld:
            await trio.sleep_forever()
        while self._version == self._member.pins.version():  # noqa: ASYNC110 (it is a file)
            await trio.sleep(POLL_SECONDS)

    def _review(self, catalogue: Catalogue) -> tuple[frozenset[str], str]:
        pins, tools = self._member.pins, catalogue.tools
        # First, so that a change during the review is seen afterwards.
        self._version = pins.version()
        definitions = {own: {**tool.definition, "name": own} for tool, own in tools.values()}
        try:
            untrusted = pins.review(self._server, definitions)
        except OSError as fault:
            return frozenset(tools), f"its pins cannot be checked: {fault}"
        reason = f"it is new or has changed. See `plugsup trust {self._member.handle}`"
        return frozenset(name for name, (_, own) in tools.items() if own in untrusted), reason
