import errno
import json
import shutil
from dataclasses import replace

import open_clip
import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt
from torch.testing import assert_close

import picca_engine
from picca_engine.api.export import index_advice
from picca_engine.contract.checkpoints import task_folder, write_task_files
from picca_engine.contract.diff import final_side, stored_diff
from picca_engine.contract.run_folder import RunFolder
from picca_engine.errors import InputError, PiccaError
from picca_engine.methods.picca.issuing import load_certificate
from picca_engine.stored import read_json
from picca_engine.training import evaluations
from tests.models import plain_user
from tests.support.engine import train
from tests.support.forked import exit_code, fork
from tests.support.libraries import KINDS, python_blocks
from tests.support.steps import quickly
from tests.support.tiny import TINY_CLIP, write_digit_task

CLIP, RAIL = KINDS[0], ("method.name=rail", "head.features=64")


def embeddings(model, photos):
    return model.embed_images(photos), model.embed_texts(plain_user.TEXTS)


def by_the_card(folder, photos, run):
    """The embeddings that each of the card's blocks gives."""
    names, found = {"folder": str(folder), "base": run.profile().model.name.partition(":")[2]}, []
    for block in python_blocks((folder / "README.md").read_text()):
        exec(block, names)
        found.append(plain_user.embeddings(photos, **names))
    assert len(found) == 2
    return found


def test_exports_give_the_runs_embeddings_without_our_code(run_of, photos, tmp_path, pytestconfig):
    """Merged and as an adapter, by the lines of the manual and by those of the card."""
    manual = python_blocks((pytestconfig.rootpath / "docs" / "models.md").read_text(encoding="utf-8"))
    assert len(manual) == 4
    jobs, expected = [], []
    for kind in KINDS:
        run, folder = run_of(kind), tmp_path / kind
        picca_engine.export(run.path, folder / "exported")
        (folder / "base").symlink_to(run.profile().model.name.partition(":")[2])
        blocks = manual[:2] if kind.startswith("open_clip") else manual[2:]
        blocks += python_blocks((folder / "exported" / "README.md").read_text())
        jobs.append({"cwd": str(folder), "blocks": blocks, "photos": list(map(str, photos))})
        model = picca_engine.load_model(run.path)
        expected += [embeddings(model, photos)] * 4
        for trained, untrained in zip(expected[-1], embeddings(model.untrained, photos), strict=True):
            assert (trained - untrained).abs().max() > 0.01
    log = tmp_path / "output.txt"
    user = fork(plain_user.main, jobs, tmp_path / "embeddings.pt", cwd=tmp_path, output=log)
    assert exit_code(user) == 0, log.read_text()
    assert "missing" not in log.read_text().lower()
    assert_close(torch.load(tmp_path / "embeddings.pt"), expected)


@pytest.mark.parametrize("method", ["lora", "c-clip"])
def test_a_loaded_model_gives_the_embeddings_that_the_run_scored(method, profile_of, monkeypatch):
    scored, embed = [], evaluations.evaluate
    monkeypatch.setattr(
        evaluations, "evaluate", lambda *args, **more: scored.append(embed(*args, **more)) or scored[-1]
    )
    run = train(profile_of(CLIP), *quickly(profile_of(CLIP), method))
    for after, row in zip((0, "low", None), scored, strict=True):
        model, first = picca_engine.load_model(run.path, after=after), row.embedded["low"]
        assert_close(model.embed_images(image.open() for image in first.set.split.images), first.images)
        assert_close(model.embed_texts(first.set.texts), first.texts)


@pytest.mark.parametrize(
    "overrides",
    [("method.name=c-clip", "lora.blocks=0"), ("method.name=lora", "lora.towers=image")],
)
def test_the_adapter_holds_the_whole_update(overrides, run_of, photos, tmp_path):
    run = run_of(CLIP, *overrides)
    picca_engine.export(run.path, tmp_path)
    assert_close(
        by_the_card(tmp_path, photos, run), [embeddings(picca_engine.load_model(run.path), photos)] * 2
    )


def test_weights_that_need_quick_gelu_keep_it_whatever_the_name_says(
    profile_of, photos, tmp_path, monkeypatch
):
    """As ViT-B-16 with OpenAI's tag: a name without QuickGELU, and a tag that asks for it."""
    base = profile_of(CLIP).parent / "base"
    tag = {"file": str(base / "open_clip_model.safetensors"), "quick_gelu": True}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-tiny", TINY_CLIP | {"quick_gelu": False})
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "ViT-tiny", {"openai": tag})
    run = train(profile_of(CLIP), "model.name=ViT-tiny", "method.name=lora")
    model = picca_engine.load_model(run.path)
    with_quick_gelu = plain_user.embeddings(photos, **plain_user.load(f"local-dir:{base}"))
    assert_close(embeddings(model.untrained, photos), with_quick_gelu)
    picca_engine.export(run.path, tmp_path)
    assert json.loads((tmp_path / "open_clip_config.json").read_text())["model_cfg"]["quick_gelu"] is True
    assert_close(by_the_card(tmp_path, photos, run), [embeddings(model, photos)] * 2)


@pytest.mark.filterwarnings("error:Found missing adapter keys")
@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_image_tower_keeps_an_index_valid(kind, run_of, photos, tmp_path):
    run = run_of(kind, "lora.towers=text", "train.steps=3")
    model = picca_engine.load_model(run.path)
    assert torch.equal(model.embed_images(photos), model.untrained.embed_images(photos))
    record = picca_engine.export(run.path, tmp_path)
    assert (record["reindex_images"], record["reindex_texts"]) == (False, True)
    assert "Images need not be indexed again" in (tmp_path / "README.md").read_text()
    index, queries = plain_user.embeddings(photos, **plain_user.load(run.profile().model.name))
    for images, texts in by_the_card(tmp_path, photos, run):
        assert torch.equal(images, index)
        assert not torch.allclose(texts, queries, atol=1e-3)
        assert_close(texts, model.embed_texts(plain_user.TEXTS))


def test_the_card_has_the_measured_scores_and_the_certificate_is_whole(run_of, tmp_path):
    run = run_of(CLIP)
    record, summary = picca_engine.export(run.path, tmp_path), run.summary()
    card = (tmp_path / "README.md").read_text()
    plain, served = summary["further"]["without_head"]["matrix"], summary["matrix"]
    assert (
        f"| mid | trained | {summary['zero_shot'][1]:.1f} | {plain[1][1]:.1f} | {served[1][1]:.1f} |\n"
        in card
    )
    assert f"| rest | held out | {summary['holdout']['rest']['before']:.1f} |" in card
    assert f"| average | {summary['metrics']['average']:.1f} |" in card
    measured = stored_diff(final_side(run))
    assert {key: record["index"][key] for key in measured.index} == measured.index
    assert f"is {measured.index['new_on_old']:.1f} if it is kept" in card
    assert f"| rest | {measured.sets[-1].index.old_on_old:.1f} |" in card
    assert record["reindex_images"] and record["calibrated"] and record["refuses"]
    assert "| low | one; two; zero | a photo of a " in card
    assert read_json(tmp_path / "export.json") == {"format": 1, **record}
    assert load_certificate(str(tmp_path / "certificate.safetensors")).reference.vv.shape == (32, 32)
    assert len({file.stat().st_mode for file in tmp_path.rglob("*") if file.is_file()}) == 1

    earlier = picca_engine.export(run.path, tmp_path / "earlier", after="low")["results"]
    assert [(row["role"], row["after"]) for row in earlier["scores"][:2]] == list(
        zip(("trained", "not trained yet"), plain[0], strict=True)
    )
    assert earlier["metrics"] is None
    assert "A kept index was not measured." in (tmp_path / "earlier/README.md").read_text()


@pytest.mark.parametrize(
    ("kept", "rebuilt", "advice"),
    [(80, 90, "can be kept"), (79.5, 80, "can be kept"), (70, 80, "should be indexed"), (70, 70, "not help")],
)
def test_the_advice_on_an_index_follows_its_recall(kept, rebuilt, advice):
    recall = {"old_on_old": 80, "new_on_old": kept, "new_on_new": rebuilt}
    index = recall | {"mean_over": ["low"], "sets": {"low": recall}}
    assert advice in index_advice({"reindex_images": True, "index": index})[0]


def test_names_stay_text_in_the_card(profile_of, tmp_path):
    name = "a|b <img src=x> [c](d) *e* `f`"
    run = train(profile_of(CLIP), f"benchmark.tasks.0.name='{name}'", "method.name=zero-shot")
    assert picca_engine.export(run.path, tmp_path)["reindex_images"] is False
    page = MarkdownIt().enable("table").render((tmp_path / "README.md").read_text())
    assert "<td>a|b &lt;img src=x&gt; [c](d) *e* `f`</td>" in page
    assert "<img" not in page
    assert "This export has neither" in page


def test_the_exported_head_classifies_as_the_card_says(run_of, tmp_path):
    run = run_of(CLIP, *RAIL, "benchmark.protocol=mtil")
    record = picca_engine.export(run.path, tmp_path)
    head, model = (
        safetensors.torch.load_file(tmp_path / "head.safetensors"),
        picca_engine.load_checkpoint(tmp_path),
    )
    names = [name for task, name in record["head"]["classes"] if task == "mid"]
    files = sorted(run.path.parent.parent.glob("data/mid/test/*/*.png"))
    by_head = (model.embed_images(files) @ head["expansion"]).relu() @ head["weights"][:, -len(names) :]
    merged = replace(model, served=replace(model.served, head=None))
    scores = merged.classify(files, names).lerp(by_head, record["head"]["share"])
    assert_close(model.classify(files, names), scores)
    hits = [names[pick] == file.parent.name for pick, file in zip(scores.argmax(dim=1), files, strict=True)]
    row = record["results"]["scores"][1]
    assert 100 * sum(hits) / len(hits) == pytest.approx(row["with_head"])
    assert row["after"] == row["before"] < row["with_head"]


def test_a_continued_run_finds_earlier_models_in_its_parent(run_of, profile_of, photos):
    profile, parent = profile_of(CLIP), run_of(CLIP)
    task = f"benchmark.tasks=[{{name='more', path='{profile.parent / 'data' / 'rest'}'}}]"
    child = train(profile, task, "train.steps=2", parent=parent.path)
    assert picca_engine.load_model(child.path).classes[-2:] == ["eight", "nine"]
    inherited = picca_engine.load_model(child.path, after="mid")
    assert torch.equal(
        inherited.embed_images(photos), picca_engine.load_model(parent.path).embed_images(photos)
    )


def test_a_folder_with_files_is_never_written_over(run_of, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for to, message in [(tmp_path, "it holds README.md"), (tmp_path / "README.md", "cannot be written to")]:
        with pytest.raises(InputError, match=message):
            picca_engine.export(run_of(CLIP).path, to)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("README.md", "mine")]


def test_a_full_disk_leaves_no_half_of_a_model(run_of, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    run = run_of(CLIP)
    monkeypatch.setattr(shutil, "copyfile", full)
    with pytest.raises(PiccaError, match="make room"):
        picca_engine.export(run.path, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def not_finite(run):
    file = task_folder(run / "checkpoints", 2) / "adapter.safetensors"
    tensors = {name: value * torch.nan for name, value in safetensors.torch.load_file(file).items()}
    files = {one.name: one.read_bytes() for one in file.parent.glob("*.safetensors")}
    write_task_files(file.parent, files | {file.name: safetensors.torch.save(tensors, {"format": "1"})})


def never_begun(run):
    (run / "events.jsonl").write_text("")
    shutil.rmtree(run / "checkpoints")
    for name in ("snapshot.json", "summary.json"):
        (run / name).unlink(missing_ok=True)


def other_base(run):
    RunFolder(run).update_record(weights_sha256="0")


@pytest.mark.parametrize(
    ("damage", "after", "message"),
    [
        (not_finite, None, "not finite"),
        (other_base, None, "its weights are not those"),
        (
            lambda run: (run / "checkpoints/after-task-002/adapter.safetensors").write_text(""),
            None,
            "it is damaged",
        ),
        (lambda run: shutil.rmtree(run / "checkpoints/after-task-002"), None, "it is missing"),
        (never_begun, None, "has not finished low"),
        (lambda run: None, "mdi", "did you mean mid"),
        (lambda run: None, 3, "from 0 to 2"),
        (lambda run: None, 0, "the base model"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_nothing(damage, after, message, run_of, tmp_path):
    damage(shutil.copytree(run_of(CLIP).path, tmp_path / "run"))
    with pytest.raises(InputError, match=message):
        picca_engine.export(tmp_path / "run", tmp_path / "out", after=after)
    assert not (tmp_path / "out").exists()


def test_bridge_has_an_adapter_and_no_merged_model(real_data, profile_of, photos, tmp_path, tmp_path_factory):
    """It downloads, so it runs only where the real data is at hand."""
    task = write_digit_task(tmp_path_factory.mktemp("digits"), (0, 1), train=2, test=1)
    sets = [f"benchmark.tasks=[{{name='digits', path='{task}'}}]", "benchmark.holdout=[]"]
    run = train(profile_of(CLIP), "model.name=bridge", "method.name=lora", "train.steps=1", *sets)
    assert picca_engine.export(run.path, tmp_path, onnx=True)["library"] is None
    assert {path.name for path in tmp_path.iterdir()} == {"README.md", "adapter", "export.json", "onnx"}
    card, names = (tmp_path / "README.md").read_text(), {"folder": str(tmp_path)}
    assert "It is not CLIP" in card
    served = (picca_engine.load_checkpoint(tmp_path), picca_engine.load_model(run.path))
    assert_close(*(embeddings(model, photos) for model in served), atol=1e-4, rtol=0)
    for block in python_blocks(card):
        exec(block, names)
    texts = torch.from_numpy(names["embed_texts"](plain_user.TEXTS))
    assert_close(texts, served[1].embed_texts(plain_user.TEXTS))
    assert_close(
        names["model"].state_dict(), picca_engine.load_model(run.path).served.encoder.adapters.merged_state()
    )
