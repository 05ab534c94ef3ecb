import re

from picca_engine.settings.loading import load_profile
from picca_engine.settings.methods import BUILT_IN_METHODS
from picca_engine.settings.profile import Profile
from picca_engine.settings.section import keys_of
from scripts.document_profiles import PAGE, page
from tests.support.recorded import write_profile


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == page(), "run: .venv/bin/python scripts/document_profiles.py"


def test_the_page_has_every_key():
    sections = [method.settings for method in BUILT_IN_METHODS.values()]
    keys = {key for section in sections for key in keys_of(Profile, {"method": section})}
    assert "method.guard" in keys
    text = page()
    assert [key for key in keys if "." in key and f"| `{key.rpartition('.')[2]}` |" not in text] == []


def test_the_pages_examples_load(tmp_path):
    example = re.search(r"```toml\n(.*?)```", page(), re.DOTALL)[1]
    overrides = re.findall(r"\| `--set '?(.*?)'?` \|", page())
    profile = load_profile(write_profile(tmp_path, example), overrides)
    assert (profile.benchmark.tasks[0].steps, profile.benchmark.holdout_names()) == (50, ["dtd"])
