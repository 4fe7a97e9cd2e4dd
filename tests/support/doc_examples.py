"""The manual's examples, so that a test runs what the reader reads."""

import re

from tests.support.workbench import PROJECT


def fenced_block(page, words):
    """The one fenced block of that page that holds these words."""
    blocks = re.findall(r"(?ms)^```\w*\n(.*?)^```", (PROJECT / page).read_text())
    [found] = [each for each in blocks if words in each]
    return found


def inline_code(page, words):
    """The first piece of inline code that begins with these words."""
    return re.search(rf"`({re.escape(words)}[^`]*)`", (PROJECT / page).read_text())[1]
