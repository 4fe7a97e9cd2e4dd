"""Extract examples from the docs, so that a test runs exactly what the reader sees."""

import re

from tests.support.workbench import PROJECT


def fenced_block(page, words):
    """The one fenced block of `page` that contains `words`."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", (PROJECT / page).read_text())
    [block] = [text for text in blocks if words in text]
    return block


def inline_code(page, words):
    """The first piece of inline code of `page` that begins with `words`."""
    return re.search(rf"`({re.escape(words)}[^`]*)`", (PROJECT / page).read_text())[1]
