"""The manual stays short, and what it points to exists."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MOST_PAGES, MOST_WORDS = 15, 9000


def passages(page):
    """Each run of text outside code blocks, with the tag of its block, such as h2, p or td."""
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [(tokens[place - 1].tag, token) for place, token in enumerate(tokens) if token.type == "inline"]


def words(page):
    return sum(len(text.content.split()) for tag, text in passages(page) if tag not in ("th", "td"))


def anchors(page):
    """As GitHub makes them."""
    titles = [text.content.lower() for tag, text in passages(page) if re.fullmatch(r"h\d", tag)]
    return {re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in titles}


def links(page):
    parts = [part for _, text in passages(page) for part in text.children]
    return [target for part in parts if (target := part.attrs.get("href") or part.attrs.get("src"))]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_manual_keeps_within_its_limits():
    counts = {page.name: words(page) for page in PAGES}
    assert len(PAGES) <= MOST_PAGES
    assert 0 < sum(counts.values()) <= MOST_WORDS, counts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if "://" not in link and not resolves(page, link)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link for link in links(PAGES[0])}


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([a-z_/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    bases = (ROOT, ROOT / "engine" / "picca_engine")
    assert "training/step.py" in named
    assert [name for name in named if not any((base / name).exists() for base in bases)] == []
