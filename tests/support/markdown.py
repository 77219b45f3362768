"""Reads Markdown as a renderer would, and makes texts that try to become markup."""

import re

from hypothesis import strategies as st
from markdown_it import MarkdownIt

MARKUP = [
    *"\\`*_[]()<>&!#|~$@:.-+=\"' \n\r\t\x00\u2028\u202e",
    *["```", "~~~", "---", "    ", "\n\n", "1.", "7)", "word", "é", "12", "\\|", "&amp;", "&#64;", ":smile:"],
    *["<img src=x>", "<!--", "[a](b)", "![a](b)", "[^1]", "https://a.example", "www.", "www.a.example"],
    *["me@a.example", "@team", "#12", "GH-12", "0a1b2c3d", "$$x$$", "$`x`$", "**a**"],
]
# What GitHub and the hub turn into links, mentions, emoji or formulas, unless it is code.
LIVE = re.compile(r"[@#$\\]|://|\bwww\.|\w\.[a-z]|GH-\d|\b[0-9a-f]{7,40}\b|:\w+:")
hostile_texts = st.lists(st.sampled_from(MARKUP), max_size=8).map("".join)


def parse(markdown):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(markdown)


def outline(markdown):
    """List the kinds of blocks, rows and cells."""
    return [token.type for token in parse(markdown)]


def shown_texts(markdown):
    """List what each heading, paragraph and cell shows, and assert that all of it is inert text."""
    texts = []
    for token in parse(markdown):
        if token.type == "inline":
            assert {child.type for child in token.children} <= {"text", "code_inline"}, token.content
            for child in token.children:
                assert child.type == "code_inline" or not LIVE.search(child.content), token.content
            texts.append("".join(child.content for child in token.children))
    return texts


def code_blocks(markdown):
    return [token.content for token in parse(markdown) if token.type == "fence"]


def one_line(text):
    return " ".join(re.sub("[\x00\u202e]", " ", text).split())
