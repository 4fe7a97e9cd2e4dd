"""A child's tool list over time: fetched, held against its pins, and fetched again on a change."""

import time
from collections.abc import Callable
from typing import NoReturn

import msgspec
import trio
from msgspec import Raw

from supervisor.kernel.calls import Tool
from supervisor.kernel.catalogue import Catalogue
from supervisor.kernel.conversation import Allowance, Conversation
from supervisor.kernel.life import Life
from supervisor.kernel.records import Member

# However often a child says that its list changed, it is fetched no more often than this.
RELIST_INTERVAL = 0.25
# How often a child with withheld tools looks whether they have been trusted.
TRUST_INTERVAL = 1.0


class Listing:
    """`complain` takes a diagnostic's rule and message. `on_list` hears whether a list is news."""

    def __init__(
        self,
        member: Member,
        pinned_as: str | None,
        prefix: str,
        allowance: Allowance,
        complain: Callable[[str, str], None],
        audit: Callable[..., None],
        on_list: Callable[[bool], None],
    ) -> None:
        # None until the first start. It outlives every process, and an ejection.
        self.catalogue: Catalogue | None = None
        # The offered names of the tools that are not as the user last trusted them.
        self.withheld: frozenset[str] = frozenset()
        self.why_withheld = ""
        self._member = member
        self._pinned_as = pinned_as
        self._prefix = prefix
        self._allowance = allowance
        self._complain = complain
        self._audit = audit
        self._on_list = on_list
        self._pins_version: object = None

    async def fetch(self, life: Life, has_tools: bool, patience: float) -> str | None:
        """Return why not, if there is no list to be had."""
        catalogue = Catalogue(self._member.plugin.name, self._prefix)
        if has_tools and (
            fault := await life.conversation.fill(catalogue, self._allowance, patience)
        ):
            return fault
        for problem in catalogue.problems:
            self._complain("tool-invalid", problem)
        withheld, why = frozenset[str](), ""
        if self._pinned_as is not None:
            withheld, why = await trio.to_thread.run_sync(self._review, self._pinned_as, catalogue)
        if life.is_over:
            return None
        if news := sorted(withheld - self.withheld):
            more = f", like {len(news) - 1} more" * (len(news) > 1)
            self._audit("withheld", tools=news[:20], count=len(news))
            self._complain("tool-withheld", f"tool {news[0]} is withheld{more}: {why}")
        is_news = (catalogue, withheld) != (self.catalogue, self.withheld)
        self.catalogue, self.withheld, self.why_withheld = catalogue, withheld, why
        self._on_list(is_news)
        return None

    async def follow(self, life: Life) -> NoReturn:
        conversation = life.conversation
        while True:
            await self._await_change(conversation)
            conversation.stale = trio.Event()
            began = time.thread_time()
            if fault := await self.fetch(life, True, self._member.settings.call_timeout):
                self._complain("connection-failure", fault)
            # A list that is costly to read is read that much less often.
            await trio.sleep(RELIST_INTERVAL + 10 * min(time.thread_time() - began, 3))

    async def _await_change(self, conversation: Conversation) -> None:
        while self.withheld and not conversation.stale.is_set():
            if (version := self._member.pins.version()) != self._pins_version:
                self._pins_version = version
                return
            with trio.move_on_after(TRUST_INTERVAL):
                await conversation.stale.wait()
        await conversation.stale.wait()

    def _review(self, server: str, catalogue: Catalogue) -> tuple[frozenset[str], str]:
        pins, tools = self._member.pins, catalogue.tools
        # First, so that a change during the review is seen afterwards.
        self._pins_version = pins.version()
        definitions = {own: _as_its_server_names_it(tool, own) for tool, own in tools.values()}
        try:
            untrusted = pins.review(server, definitions)
        except OSError as fault:
            return frozenset(tools), f"its pins cannot be checked: {fault}"
        why = f"it is new or has changed. See `plugsup trust {self._member.handle}`"
        return frozenset(name for name, (_, own) in tools.items() if own in untrusted), why


def _as_its_server_names_it(tool: Tool, name: str) -> Raw:
    """So that another prefix is no change."""
    members = msgspec.json.decode(tool.raw, type=dict[str, Raw])
    return Raw(msgspec.json.encode({**members, "name": name}))
