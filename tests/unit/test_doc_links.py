"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import collections
import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from tests.support.commands import REPO

PAGES = sorted([*REPO.glob("*.md"), *REPO.glob("docs/**/*.md")])


def nodes(page):
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return SyntaxTreeNode(tokens).walk()


def anchors(page):
    """The names that GitHub gives to the headings. It numbers those that repeat."""
    seen = collections.Counter()
    for heading in (node for node in nodes(page) if node.type == "heading"):
        parts = (node.content for node in heading.walk() if node.type in ("text", "code_inline"))
        name = re.sub(r"[^\w\- ]", "", "".join(parts).lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def broken_links(page):
    for node in nodes(page):
        if node.type not in ("link", "image"):
            continue
        link = urlsplit(node.attrs["href" if node.type == "link" else "src"])
        if link.scheme:
            continue
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists() or (link.fragment and unquote(link.fragment) not in anchors(target)):
            yield link.geturl()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_broken_links_are_found(tmp_path):
    (tmp_path / "other.md").write_text("# The host's `cost`\n# Twice\n# Twice\n```\n# Code\n```\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n"
        "[a](#top) [b](other.md#the-hosts-cost) [c](other.md#twice-1) `[d](code.md)`\n"
        "[e](#bottom) [over two\nlines](other.md#code) ![f](lost.png)\n\n"
        "| Table |\n|---|\n| [g](lost.md) |\n"
    )
    assert list(broken_links(page)) == ["#bottom", "other.md#code", "lost.png", "lost.md"]
