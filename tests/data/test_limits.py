import json

import pytest
import tomli_w
from PIL import Image

from picca_engine import limits
from picca_engine.api.labels import resolve_labels
from picca_engine.data.images import FileImage
from picca_engine.data.stream import load_pairs
from picca_engine.errors import InputError, ignore_progress
from picca_engine.settings.loading import load_profile
from tests.support.datasets import load, refusal, write_class_folders, write_images, write_text

WORD = "ab" * 50_000
NAMES = [f"{number}.png" for number in range(10)]


def rows_with(text):
    return list(zip(NAMES, [*("plain" for _ in NAMES[1:]), text], strict=True))


def as_csv(folder, text, column="caption"):
    lines = "".join(f"{name},{own}\n" for name, own in rows_with(text))
    return write_text(write_images(folder, NAMES) / "set.csv", f"image,{column}\n{lines}")


def as_json_lines(folder, text):
    lines = "".join(json.dumps({"image": name, "caption": own}) + "\n" for name, own in rows_with(text))
    return write_text(write_images(folder, NAMES) / "set.jsonl", lines)


def as_coco(folder, text):
    content = {
        "images": [{"id": name, "file_name": name} for name in NAMES],
        "annotations": [{"image_id": name, "caption": own} for name, own in rows_with(text)],
    }
    return write_text(write_images(folder, NAMES) / "captions_train.json", json.dumps(content))


@pytest.mark.parametrize(
    ("write", "place"), [(as_csv, "row 11"), (as_json_lines, "row 10"), (as_coco, "9.png")]
)
@pytest.mark.parametrize("text", [WORD, "a b " * 26_000, "a b " * 50_000], ids=["word", "text", "cell"])
def test_a_caption_past_a_limit_is_refused_by_file_and_place(tmp_path, write, place, text):
    file = write(tmp_path, text)
    message = refusal(file, protocol="retrieval")
    assert str(file) in message and place in message and "limit" in message and len(message) < 400
    with pytest.raises(InputError, match="limit"):
        load_pairs(str(file), None, ignore_progress)


@pytest.mark.parametrize(
    "text",
    ["a" * limits.WORD_LENGTH, "word " * 19_999 + "words", "一只猫坐在窗台上。" * 1_000],
    ids=["word", "text", "chinese"],
)
def test_a_caption_within_the_limits_is_kept_whole(tmp_path, text):
    task = load(as_csv(tmp_path, text), protocol="retrieval")
    assert (text,) in [*task.train.captions, *task.test.captions]


def test_a_class_name_past_a_limit_is_refused_in_any_layout(tmp_path):
    assert "set.csv: row 11 has a label that has a word" in refusal(as_csv(tmp_path, WORD, "label"))
    split = {"train": [[NAMES[0], 0, WORD]], "test": [[NAMES[1], 0, WORD]]}
    file = write_text(tmp_path / "split_zhou_Ours.json", json.dumps(split))
    assert f"{file}: a class name has a word" in refusal(file)


@pytest.mark.parametrize(
    "keys", [{"templates": [WORD + "{}"]}, {"class_names": [WORD]}, {"class_names": {"cat": WORD}}]
)
def test_a_profiles_texts_have_the_same_limits(tmp_path, keys):
    file = write_text(tmp_path / "p.toml", tomli_w.dumps({"benchmark": {"tasks": [{"name": "dtd", **keys}]}}))
    with pytest.raises(InputError, match=rf"p\.toml: benchmark\.tasks\.0\.{next(iter(keys))}.*2,000 letters"):
        load_profile(file)


def test_labels_and_their_template_have_the_same_limits():
    for labels, template in ((["cat", WORD], None), (["cat", "dog"], WORD + " {}")):
        with pytest.raises(InputError, match="2,000 letters"):
            resolve_labels(labels, template, [])


@pytest.mark.parametrize("size", [(1, 2_000_000), (2_001, 2)])
def test_one_narrow_image_is_refused_by_name(tmp_path, size):
    file = write_class_folders(tmp_path, each=20) / "cat/strip.png"
    Image.new("L", size).save(file)
    assert f"{file}: it is {size[0]:,} x {size[1]:,} pixels" in refusal(tmp_path)
    with pytest.raises(OSError, match="ratio"):
        FileImage(file).open()
    Image.new("L", (2, 2 * limits.ASPECT_RATIO)).save(file)
    task = load(tmp_path)
    assert len(task.train) + len(task.test) == 41
