"""Twelve months by the commands of docs/models.md. Each month's scores are compared with what is served.

From the project's root: python -m benchmarks.months SPECIALIST_ROOT DATA_ROOT NEW_FOLDER [--set KEY=VALUE]...

The first root holds steel/ and plantvillage/, and the second cifar100/ and flickr8k/.
With two test images a class, the gate stops a sound month too if one of them breaks. The story then goes on
with --force, and that month's line has `forced`.
Only copies are deleted. The ONNX files are served in a new environment with onnxruntime and Pillow alone.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import venv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

import picca_engine
from picca_engine.errors import ExitCode
from tests.support.commands import Result, completed

MANUAL = Path(__file__).parents[1] / "docs" / "models.md"
SHOTS, SCORED = 4, 2
# Sized for a few minutes of one CPU core.
SETTINGS = ("lora.blocks=1", "train.steps=10", "train.batch_size=8", "monitor.enabled=false")
SERVER = """
import json, re, sys
folder, files, pictures, captions, ids = json.load(sys.stdin)
exec(re.search("```python(.*?)```", open(f"{folder}/README.md", encoding="utf-8").read(), re.DOTALL)[1])
answers = classify(files)
if captions:
    found = session.run(["embeddings"], {"pixels": np.stack([pixels(file) for file in pictures])})[0]
    texts = onnxruntime.InferenceSession(f"{folder}/onnx/text.onnx").run(None, {"input_ids": ids})[0]
    answers += [captions[best] for best in (found @ texts.T).argmax(axis=1)]
assert "torch" not in sys.modules
print(json.dumps(answers))
"""
Examples = Sequence[tuple[Path, str]]
"""Images, each with its class or its caption."""


@dataclass
class Month:
    name: str
    train: Examples
    test: Examples
    captions: bool = False
    towers: str = "both"
    shuffled: bool = False
    """Its training images first come with each class under the next one's name."""

    def write(self, data: Path, *, shuffled: bool = False) -> None:
        names = sorted({text for _, text in self.train})
        moved = dict(zip(names, names[shuffled:] + names[:shuffled], strict=True))
        shutil.rmtree(data / self.name / "train", ignore_errors=True)
        for split, examples in (("train", self.train), ("test", self.test)):
            for number, (image, text) in enumerate(examples):
                folder = "" if self.captions else moved[text] if split == "train" else text
                copy = data / self.name / split / folder / f"{number}{image.suffix}"
                if not copy.exists():
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(image, copy)
                    if self.captions:
                        copy.with_suffix(".txt").write_text(text, encoding="utf-8")


@dataclass
class Story:
    folder: Path
    python: str
    """That of the environment which serves the ONNX files."""
    settings: Sequence[str]
    done: list[Month] = field(default_factory=list)
    forced: bool = False
    """Whether the latest month was taken though it missed its gate."""

    def live_through(self, month: Month) -> dict[str, Any]:
        first, later, stopped = manual_blocks()
        commands = later if self.done else first
        figures = dict[str, Any](month=month.name)
        month.write(self.folder / "data", shuffled=month.shuffled)
        if month.shuffled:
            init, batch, export, *_ = commands
            self.run(init, month)
            self.run(batch + " --force" * self.forced, month, ExitCode.REQUIREMENT_MISSED)
            self.run(export, month, ExitCode.BAD_INPUT)
            figures["stopped_by"] = [
                check["message"] for check in self.read(month).verdicts if not check["holds"]
            ]
            figures["diff"] = "".join(self.run(command, month).out for command in stopped)
            month.write(self.folder / "data")
            commands = commands[1:]
        for command in commands:
            self.run_sound(command, month)
        assert not (self.folder / "data" / month.name / "train").exists()
        self.done.append(month)
        record = json.loads((self.folder / "served" / month.name / "export.json").read_bytes())
        figures |= {"classes": len(record["classes"]), "reindex_images": record["reindex_images"]}
        figures["forced"] = self.forced
        figures["gates"] = {check["key"]: check["value"] for check in record["verdicts"]}
        summary = self.read(month).summary
        return (
            figures | {"last": summary["metrics"]["last"], "reported": summary["matrix"][-1]} | self.served()
        )

    def read(self, month: Month) -> picca_engine.Run:
        return picca_engine.read_run(self.folder / "logs" / month.name)

    def run_sound(self, line: str, month: Month) -> None:
        """Runs a line of a month whose labels are right."""
        line += " --force" * (self.forced and line.startswith(("picca-tui batch", "picca-tui export")))
        if line.startswith("picca-tui batch"):
            self.forced = (
                self.run(line, month, ExitCode.DONE, ExitCode.REQUIREMENT_MISSED).code != ExitCode.DONE
            )
        else:
            self.run(line, month)

    def run(self, line: str, month: Month, *codes: int) -> Result:
        """Runs a line of the manual, where "jan" is the first or previous month, and "feb" a later one."""
        names = {"jan": self.done[-1].name if self.done else month.name, "feb": month.name}
        program, *words = shlex.split(re.sub(r"\b(jan|feb)\b", lambda match: names[match[0]], line), True)
        if program != "picca-tui":
            subprocess.run([program, *words], cwd=self.folder, check=True)
            return Result(0, "", "")
        if words[0] == "batch":
            words += [f"--set={setting}" for setting in (*self.settings, f"lora.towers={month.towers}")]
        return self.picca_tui(*words, codes=codes or [ExitCode.DONE])

    def picca_tui(self, *words: Any, codes: Sequence[int] = (ExitCode.DONE,)) -> Result:
        result = completed(*words, cwd=self.folder)
        assert result.code in codes, f"{words} ended with {result.code}\n{result.out}\n{result.err}"
        return result

    def served(self) -> dict[str, Any]:
        """Returns each month's score, from the answers that each way of serving gives."""
        name = self.done[-1].name
        files = [str(image) for month in self.done if not month.captions for image, _ in month.test]
        described = [
            (str(image), text) for month in self.done if month.captions for image, text in month.test
        ]
        pictures, captions = [image for image, _ in described], [text for _, text in described]

        lines = self.picca_tui("predict", name, *files, "--json").lines
        if captions:
            labels = [f'--labels="{text}"' for text in captions]
            lines += self.picca_tui("predict", name, *pictures, *labels, "--template={}", "--json").lines
        answers = {"predict": [line["after"][0]["label"] for line in lines]}

        model = picca_engine.load_model(self.folder / "logs" / name)
        answers["load_model"] = [model.classes[best] for best in model.classify(files).argmax(dim=1)]
        if captions:
            cosines = model.embed_images(pictures) @ model.embed_texts(captions).T
            answers["load_model"] += [captions[best] for best in cosines.argmax(dim=1)]

        folder = self.folder / "served" / name
        ids = [
            month.ids for month in Tokenizer.from_file(f"{folder}/onnx/tokenizer.json").encode_batch(captions)
        ]
        request = json.dumps([str(folder), files, pictures, captions, ids])
        printed = subprocess.check_output([self.python, "-I", "-c", SERVER], input=request, text=True)
        answers["onnx"] = json.loads(printed)
        by_image = {way: dict(zip([*files, *pictures], given, strict=True)) for way, given in answers.items()}
        scores = {way: [_score(month.test, given) for month in self.done] for way, given in by_image.items()}
        differing = sum(len(set(given)) > 1 for given in zip(*answers.values(), strict=True))
        return scores | {"images": len(answers["onnx"]), "answered_differently": differing}


def _score(test: Examples, answers: dict[str, str]) -> float:
    return 100 * sum(answers[str(image)] == text for image, text in test) / len(test)


def disagreements(figures: dict[str, Any]) -> list[str]:
    return [
        way
        for way in ("predict", "load_model", "onnx")
        if any(
            abs(reported - served) > 1e-3
            for reported, served in zip(figures["reported"], figures[way], strict=True)
        )
    ]


def manual_blocks(heading: str = "Month by month") -> list[list[str]]:
    """Returns a recipe's commands: the first month's, a later one's, and any for one that a gate stops."""
    section = MANUAL.read_text(encoding="utf-8").partition(f"## {heading}")[2].partition("\n## ")[0]
    return [
        block.splitlines() for block in re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    ]


def year(specialist: Path, data: Path) -> Iterator[Month]:
    """Yields the months. A class that comes again brings new images."""
    steel, plants, things = specialist / "steel", specialist / "plantvillage", data / "cifar100"
    rust, healthy, rot = "corn leaf with common rust", "healthy corn leaf", "apple leaf with black rot"
    homes = dict.fromkeys(("crazing", "patches", "scratches", "inclusion"), steel)
    homes |= dict.fromkeys((rust, healthy, rot), plants) | dict.fromkeys(("apple", "mushroom"), things)
    unused = {
        (split, label): iter(sorted((home / split / label).iterdir()))
        for label, home in homes.items()
        for split in ("train", "test")
    }

    def labelled(name: str, *classes: str, times: int = 1, **more: Any) -> Month:
        train, test = (
            [(next(unused[split, label]), label) for label in classes for _ in range(times * count)]
            for split, count in (("train", SHOTS), ("test", SCORED))
        )
        return Month(name, train, test, **more)

    yield labelled("jan", "crazing", "patches")
    yield labelled("feb", rust, healthy)
    # The wrong labels outnumber the right ones of the months before.
    yield labelled("mar", "crazing", rust, times=3, shuffled=True)
    yield labelled("apr", "patches", "scratches")
    yield labelled("may", "inclusion", "scratches", towers="text")
    yield labelled("jun", "patches", healthy)
    yield labelled("jul", healthy, rot)
    yield labelled("aug", "inclusion", rot)
    yield labelled("sep", "apple", rot)
    pairs = _flickr(data / "flickr8k")
    yield Month("oct", pairs[: 2 * SHOTS], pairs[-2 * SCORED :], captions=True)
    yield labelled("nov", "apple", healthy)
    yield labelled("dec", "mushroom", "patches")


def _flickr(folder: Path) -> Examples:
    rows = (folder / "Flickr8k_text" / "Flickr8k.token.txt").read_text(encoding="utf-8").splitlines()
    first = [row.split("#0\t") for row in rows if "#0\t" in row and '"' not in row]
    return [(folder / "Flicker8k_Dataset" / name, caption.strip()) for name, caption in first]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("specialist", "data", "folder"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--python", help="An environment's with onnxruntime and pillow, and no torch.")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    if not (python := arguments.python):
        venv.create(arguments.folder / "server", with_pip=True)
        python = str(arguments.folder / "server" / "bin" / "python")
        install = [python, "-I", "-m", "pip", "install", "-q", "onnxruntime", "pillow"]
        subprocess.run(install, check=True)
    if subprocess.run([python, "-I", "-c", "import torch"], capture_output=True).returncode == 0:
        parser.error(f"{python} has torch")
    story, faults = Story(arguments.folder, python, [*SETTINGS, *arguments.set]), 0
    for month in year(arguments.specialist, arguments.data):
        figures = story.live_through(month)
        print(json.dumps(figures | {"disagree": disagreements(figures)}), flush=True)
        faults += len(disagreements(figures))
        # An export of CLIP takes 1.2 GB.
        shutil.rmtree(arguments.folder / "served" / month.name)
    return ExitCode.FAILED if faults else ExitCode.DONE


if __name__ == "__main__":
    sys.exit(main())
