"""The gates on classes over chains of months, against counts of what `predict` answers."""

import json
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import open_clip
import pytest
import tomli_w
from PIL import Image

from picca_engine.contract.requirements import read_verdicts
from picca_engine.jobs.__main__ import perform
from picca_tui.commands import models
from picca_tui.headless import results
from tests.support.engine import new_run, resume
from tests.support.tiny import write_tiny_clip

SETTINGS = {
    "method": {"name": "lora"},
    "head": {"name": "ridge", "features": 256, "ridge": 0.001},
    "monitor": {"enabled": False},
    "train": {"steps": 1, "batch_size": 8, "device": "cpu"},
}


@pytest.fixture(autouse=True)
def _quick_jobs(monkeypatch):
    """Jobs run in this process, and the vocabulary is read once."""

    def run_job(name, **arguments):
        return perform(name, json.loads(json.dumps(arguments, default=str)))

    for module in (models, results):
        monkeypatch.setattr(module, "run_job", run_job)
    monkeypatch.setattr(open_clip, "get_tokenizer", cache(open_clip.get_tokenizer))


class Months:
    """A chain of runs on noisy colour patterns, of which each has a name."""

    def __init__(self, folder, picca, seed=0):
        self.folder, self.picca, self.random = folder, picca, np.random.default_rng(seed)
        self.runs, self.patterns = [], {}

    def add(self, name, looks, *, train=20, test=8):
        """`looks` gives each class the name of the pattern that its images show."""
        for label, look in looks.items():
            pattern = self.patterns.setdefault(look, self.random.uniform(0, 255, (2, 2, 3)))
            for split, count in (("train", train), ("test", test)):
                (index := self.folder / name / split / label).mkdir(parents=True)
                for number in range(count):
                    pixels = (pattern + self.random.normal(0, 25, pattern.shape)).clip(0, 255)
                    Image.fromarray(pixels.astype("uint8")).resize((32, 32)).save(index / f"{number}.png")
        benchmark = {"protocol": "incremental", "tasks": [{"name": name, "path": name}]}
        tables = SETTINGS | {"model": write_tiny_clip(self.folder / "model"), "benchmark": benchmark}
        (profile := self.folder / f"{name}.toml").write_text(tomli_w.dumps(tables))
        run = new_run(profile, parent=self.runs[-1].path if self.runs else None, name=name)
        assert resume(run) == 0, run.summary()["message"]
        self.runs.append(run)

    def accuracies(self, run):
        """For each (month, class) that the run has learned, by `predict`."""
        months = [self.folder / task / "test" for task in run.state().tasks]
        images, hits = Counter(), Counter()
        for line in self.picca("predict", run.path, *months, "--json", "--device=cpu").lines:
            month, _, label, _ = Path(line["image"]).parts[-4:]
            images[month, label] += 1
            hits[month, label] += line["after"][0]["label"] == label
        return {key: 100 * hits[key] / count for key, count in images.items()}

    def check(self, *texts):
        """The exit code, and each key's figure."""
        code = self.picca("resume", self.runs[-1].path, *(f"--require={text}" for text in texts)).code
        return code, {verdict.key: verdict.value for verdict in read_verdicts(self.runs[-1])}


def as_they_look(*names):
    return {name: name for name in names}


@pytest.mark.parametrize("seed", range(6))
def test_a_gate_misses_exactly_when_a_class_counted_from_predict_is_past_the_bound(seed, tmp_path, picca):
    months = Months(tmp_path, picca, seed)
    random, known = months.random, ["cat", "dog", "owl"]
    months.add("jan", as_they_look(*known), test=int(random.integers(1, 31)))
    damages = [("none", "exchanged", "taken over")[(seed + month) % 3] for month in range(1 + seed % 2)]
    for name, damage in zip(("feb", "mar"), damages, strict=False):
        first, second, *_ = random.permutation(known).tolist()
        new = [f"{name} {number}" for number in range(random.integers(0, 13))]
        looks = {
            "none": as_they_look(first, second),
            "exchanged": {first: second, second: first},
            "taken over": {f"{name} rival": first, second: second},
        }[damage]
        sizes = {"train": int(random.integers(19, 25)), "test": int(random.integers(1, 13))}
        months.add(name, looks | as_they_look(*new), **sizes)
        known += new

    *earlier, now = map(months.accuracies, months.runs)
    changes = {key: now[key] - before for key, before in earlier[-1].items()}
    best = {key: max(scores.get(key, 0) for scores in earlier) for key in changes}
    worst = min(changes, key=changes.get)
    assert changes[worst] < 0 or damages[-1] == "none"
    figures = {
        "worst_class_change": changes[worst],
        f"class.{worst[1]}.change": changes[worst],
        "worst_class_forgetting": max(best[key] - now[key] for key in best),
    }
    for key, figure in figures.items():
        comparison, sign = ("<=", 1) if key == "worst_class_forgetting" else (">=", -1)
        for slack in (-0.01, 0.01, random.uniform(-30, 30)):
            code, values = months.check(f"{key}{comparison}{figure + sign * slack}")
            assert (code, values[key]) == (3 if slack < 0 else 0, pytest.approx(figure))


@pytest.mark.parametrize("gone", ["jan", "jan/test/cat"])
def test_a_class_whose_earlier_images_are_gone_has_no_figure(gone, tmp_path, picca):
    months = Months(tmp_path, picca)
    months.add("jan", as_they_look("cat", "dog", "owl"))
    months.add("feb", as_they_look("cat", "fox"))
    shutil.rmtree(tmp_path / gone)
    months.add("mar", as_they_look("cat", "elk"))
    nulls = ("class.cat.change", "class.cat", "worst_class_change")
    assert months.check(*(f"{key}>=-100" for key in nulls)) == (3, dict.fromkeys(nulls))
    assert months.check("worst_class_forgetting<=100")[1]["worst_class_forgetting"] is None
    partial = (
        "class.fox.change>=-100",
        "scored.worst_class_change>=-100",
        "scored.worst_class_forgetting<=100",
    )
    assert months.check(*partial)[0] == 0
