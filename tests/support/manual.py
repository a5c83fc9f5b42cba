"""Reads the README and the pages under docs/: their examples, links and headings."""

import re
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


class CodeBlock(NamedTuple):
    location: str  # page name and line number
    language: str
    code: str


def read_code_blocks(page):
    """Yield the code blocks of `page`. Indented blocks, and inline code that starts with `ov-frontend`, are shell."""
    line = 0
    for token in _parse_tokens(page):
        line = token.map[0] + 1 if token.map else line
        if token.type in ("fence", "code_block"):
            yield CodeBlock(f"{page.name}:{line}", token.info if token.type == "fence" else "sh", token.content)
        elif token.type == "code_inline" and token.content.startswith("ov-frontend "):
            yield CodeBlock(f"{page.name}:{line}", "sh", token.content)


def split_commands(block):
    """Return the individual shell commands in `block`, without comments."""
    lines = re.sub(r"\s+#.*", "", block.code.replace("\\\n", " "))
    return [" ".join(command.split()) for command in re.split(r"\n|&&", lines) if command.strip()]


def read_links(page):
    return [token.attrs["href"] for token in _parse_tokens(page) if token.type == "link_open"]


def read_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    tokens = _parse_tokens(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def _parse_tokens(page):
    parsed = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for outer in parsed for token in (outer, *(outer.children or ()))]
