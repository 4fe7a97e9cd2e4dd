"""The manual's links lead somewhere."""

import re

from tests.support.workbench import PROJECT

PATTERNS = "*.md", "docs/*.md", "plugins/README.md", "plugins/*/README.md", "examples/*/README.md"
PAGES = [page for pattern in PATTERNS for page in sorted(PROJECT.glob(pattern))]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """The anchors of a page's headings, as GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_and_anchor_resolves():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(PROJECT)}: {path}#{anchor}")
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = (PROJECT / "README.md").read_text()
    assert [page for page in PROJECT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []
