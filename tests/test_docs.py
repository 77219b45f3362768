"""The manual's links lead somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def links_in(page):
    spans = [span for block in parse(page) for span in block.children or []]
    return [target for span in spans if (target := span.attrGet("href") or span.attrGet("src"))]


def anchors_in(page):
    """Name each heading as GitHub does."""
    blocks = parse(page)
    headings = [blocks[index + 1] for index, block in enumerate(blocks) if block.type == "heading_open"]
    titles = ["".join(span.content for span in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def broken_links(page):
    broken = []
    for link in links_in(page):
        parts = urlsplit(link)
        if parts.scheme:
            continue
        target = page.parent / unquote(parts.path) if parts.path else page
        if not target.exists() or (parts.fragment and unquote(parts.fragment) not in anchors_in(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `POST /a_b`, v1.7\n\n```\n# Comment\n```\n\n| Links |\n|---|\n"
        "| [a](#post-a_b-v17) [b](page.md#comment) [c](gone.md) ![d](gone.png) [e](https://example.com) |\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md", "gone.png"]
