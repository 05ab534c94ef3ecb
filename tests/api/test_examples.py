"""docs/python.md and docs/tutorial.md, run as they are written."""

import re
import shlex
import shutil
from types import SimpleNamespace

import open_clip
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import picca_engine
from tests.support.commands import completed
from tests.support.libraries import python_blocks, write_model
from tests.support.tiny import write_digit_task, write_tiny_profile


@pytest.fixture(scope="module")
def page(pytestconfig):
    return (pytestconfig.rootpath / "docs" / "python.md").read_text()


@pytest.fixture(scope="module")
def done(page, tmp_path_factory):
    """The folder and the variables that the examples leave."""
    folder = tmp_path_factory.mktemp("examples")
    model = write_model("open_clip-clip", folder / "base")
    write_tiny_profile(folder, ("low", "mid"), model=model).rename(folder / "profile.toml")
    for name, digits in (("birds", (0, 1)), ("machines", (2, 3))):
        shutil.copytree(write_digit_task(folder / "digits" / name, digits, train=24) / "train", folder / name)
    shutil.copy(folder / "birds" / "zero" / "0.png", folder / "photo.jpg")
    names = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for block in python_blocks(page):
            exec(block, names)
    return SimpleNamespace(**names, folder=folder)


def test_a_run_is_trained_and_read(done):
    run = picca_engine.read_run(done.folder / "logs" / "first")
    assert run.status == "finished"
    assert len(done.losses) == 2 * 20
    assert run.summary["tasks"] == ["low", "mid"]


def test_the_exported_model_is_the_trained_one(done):
    photo = [done.folder / "photo.jpg"]
    torch.testing.assert_close(done.shipped.embed_images(photo), done.model.embed_images(photo))
    assert not torch.allclose(done.model.embed_images(photo), done.model.untrained.embed_images(photo))


def test_the_weights_of_one_s_own_loop_load_in_open_clip(done):
    merged = open_clip.create_model(f"local-dir:{done.folder / 'base'}").eval()
    pixels = done.pixels
    base_embeddings = merged.encode_image(pixels)
    merged.load_state_dict(torch.load(done.folder / "tuned.pt"))
    torch.testing.assert_close(
        merged.encode_image(pixels), done.net.encode_image(pixels), atol=1e-5, rtol=1e-4
    )
    assert not torch.allclose(merged.encode_image(pixels), base_embeddings, atol=1e-3)
    assert done.picca.terms.keys() == {"spec", "sub", "pi", "score", "guard", "tether", "names"}


def test_the_state_of_one_s_own_loop_brings_back_every_task(done):
    again = picca_engine.PiccaLoss(
        open_clip.create_model(f"local-dir:{done.folder / 'base'}"), done.tokenizer, {"lora.rank": 8}
    )
    again.load_state_dict(done.picca.state_dict())
    torch.testing.assert_close(again.merged_state_dict(), done.picca.merged_state_dict(), atol=0, rtol=0)


def test_one_s_own_loop_goes_on_exactly_from_a_state_saved_inside_a_task(done):
    def steps(state, count):
        torch.manual_seed(0)
        net = open_clip.create_model(f"local-dir:{done.folder / 'base'}")
        picca = picca_engine.PiccaLoss(net, done.tokenizer, {"lora.rank": 8, "method.anchors_per_step": 9})
        picca.load_state_dict(state)
        optimiser, terms = torch.optim.SGD(picca.parameters(), 0.01), []
        with picca.task(["cat", "dog"]):
            for _ in range(count):
                optimiser.zero_grad()
                picca(done.pixels, net.encode_image(done.pixels)).backward()
                optimiser.step()
                terms.append(picca.terms)
            return terms, picca.state_dict()

    start = done.picca.state_dict()
    whole, (first, saved) = steps(start, 4)[0], steps(start, 2)
    torch.testing.assert_close(first + steps(saved, 2)[0], whole, atol=0, rtol=0)
    assert whole[3]["guard"] != whole[2]["guard"]


def test_tensorboard_s_own_reader_finds_the_events(done):
    run = picca_engine.read_run(done.folder / "logs" / "first")
    mirror = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [point.step for point in mirror.Scalars("loss/task")] == list(range(1, 41))
    assert [point.value for point in mirror.Scalars("loss/task")] == pytest.approx(done.losses, rel=1e-5)
    scores = [run.summary["zero_shot"][0], *(row[0] for row in run.summary["matrix"])]
    assert [point.value for point in mirror.Scalars("score/low")] == pytest.approx(scores, abs=1e-3)


def test_predict_scores_labels_before_and_after_training(done):
    arguments = ("predict", "first", "photo.jpg", "--labels", "sparrow,tractor", "--json")
    result = completed(*arguments, cwd=done.folder)
    assert result.code == 0, result.err
    (line,), labels = result.lines, ["sparrow", "tractor"]
    for key, model in (("before", done.model.untrained), ("after", done.model)):
        wanted = model.classify([done.folder / "photo.jpg"], labels)[0].tolist()
        scores = {answer["label"]: answer["score"] for answer in line[key]}
        assert [scores[label] for label in labels] == pytest.approx([100 * p for p in wanted], abs=0.1)


def test_the_tutorial_leads_from_a_folder_of_images_to_a_served_model(pytestconfig, tmp_path, monkeypatch):
    page = (pytestconfig.rootpath / "docs" / "tutorial.md").read_text(encoding="utf-8")
    model, profile = write_model("open_clip-clip", tmp_path / "base"), tmp_path / "photos" / "picca.toml"
    tasks = {"birds": (0, 1), "tools": (2, 3)}
    for line in "".join(re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)).splitlines():
        program, command, *arguments = shlex.split(line)
        if command == "init":
            name = next(iter(tasks))
            digits = write_digit_task(tmp_path / "digits" / name, tasks.pop(name), train=20, test=1)
            shutil.copytree(digits / "train", tmp_path / "photos" / name)
            shutil.copy(min(digits.glob("test/*/*.png")), tmp_path / "new.jpg")
        result = completed(command, *arguments, cwd=tmp_path)
        assert (program, result.code) == ("picca-tui", 0), f"{line}\n{result.err}"
        if command == "init":
            # A tiny CLIP stands in for the one that would be downloaded.
            profile.write_text(profile.read_text().replace("ViT-B-16-quickgelu", model["name"]))

    monkeypatch.chdir(tmp_path)
    (block,), names = python_blocks(page), {}
    exec(block, names)
    assert names["model"].classes == ["one", "zero", "three", "two"]
    assert names["label"] == "three"
    assert (tmp_path / "preview.png").exists()
