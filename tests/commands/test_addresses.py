"""An address in a user's name stays text in Markdown, also for a reader that links bare addresses."""

import html
import re

import pytest
from markdown_it import MarkdownIt

import picca_engine
from tests.support.engine import train
from tests.support.tiny import write_tiny_profile

NAMES = {
    "zero": "see www.example.com",
    "one": "https://example.com/a_b?c=1&d=2|`x`",
    "two": "ask me@example.org; or mailto:me@example",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    profile = write_tiny_profile(tmp_path_factory.mktemp("addresses"), ("low",), method={"name": "zero-shot"})
    names = ", ".join(f"{folder} = '{name}'" for folder, name in NAMES.items())
    return train(profile, f"benchmark.tasks.0.class_names={{{names}}}", "benchmark.tasks.0.name=example.net")


def assert_stays_text(markdown):
    page = MarkdownIt("gfm-like").render(markdown)
    assert "<a " not in page
    # GitHub finds mail addresses once escapes are resolved, anywhere but in code.
    assert "@example" not in re.sub("<code>.*?</code>", "", page)
    text = html.unescape(re.sub("<.*?>", "", page))
    assert all(name in text for name in NAMES.values())


def test_the_summary_links_no_address(run, picca, tmp_path):
    gates = (f"--require=class.{name}>=0" for name in NAMES.values())
    assert picca("resume", run.path, "--summary", "page.md", *gates).code == 0
    assert_stays_text((tmp_path / "page.md").read_text())


def test_the_model_card_links_no_address(run, tmp_path):
    picca_engine.export(run.path, tmp_path)
    assert_stays_text((tmp_path / "README.md").read_text())
