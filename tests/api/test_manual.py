"""The manual stays short, and what it points to exists."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
MOST_PAGES, MOST_WORDS_OF_PROSE, MOST_WORDS = 17, 9000, 15_000


def passages(page):
    """Each run of text outside code blocks, with the tag of its block, such as h2, p or td."""
    tokens = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [(tokens[index - 1].tag, token) for index, token in enumerate(tokens) if token.type == "inline"]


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
    assert 0 < sum(counts.values()) <= MOST_WORDS_OF_PROSE, counts


def test_so_do_its_tables_and_code_beside_the_reference_of_settings():
    manual = [page for page in PAGES if page.name not in ("CHANGELOG.md", "profiles.md")]
    counts = {page.name: len(page.read_text(encoding="utf-8").split()) for page in manual}
    assert 0 < sum(counts.values()) < MOST_WORDS, counts


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert [link for link in links(page) if "://" not in link and not resolves(page, link)] == []


def test_the_pages_that_messages_and_comments_name_exist():
    files = [*ROOT.glob("profiles/*.toml")]
    files += [file for top in ("engine", "picca_tui", "benchmarks") for file in (ROOT / top).rglob("*.py")]
    texts = (file.read_text(encoding="utf-8") for file in files)
    named = {link for text in texts for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", text)}
    assert "docs/benchmarks.md" in named
    assert [link for link in named if not resolves(PAGES[0], link)] == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link for link in links(PAGES[0])}


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([a-z_/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8"))
    bases = (ROOT, ROOT / "engine" / "picca_engine")
    assert "training/step.py" in named
    assert [name for name in named if not any((base / name).exists() for base in bases)] == []
