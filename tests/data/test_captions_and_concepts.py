import json
import pickle
from pathlib import Path

from picca_engine.data.stream import load_pairs, load_stream
from picca_engine.settings.catalogue import CATALOGUE
from picca_engine.settings.loading import load_profile
from tests.support.datasets import benchmark_of, identities, load, refusal, write_images, write_text


def by_file(split):
    return {Path(image.name).name: texts for image, texts in zip(split.images, split.captions, strict=True)}


def test_coco_joins_on_the_id_and_leaves_out_uncaptioned_images(tmp_path):
    for split in ("train", "val"):
        images = [{"id": number, "file_name": f"{split}{number}.jpg"} for number in (9, 4, 7)]
        notes = [
            {"image_id": number, "caption": f"{text} {number}\n"}
            for number, text in ((4, "a"), (9, "b"), (4, "c"))
        ]
        write_images(tmp_path / f"coco/{split}2017", [image["file_name"] for image in images])
        write_text(
            tmp_path / f"coco/annotations/captions_{split}2017.json",
            json.dumps({"images": images, "annotations": notes}),
        )
    expected = {"val9.jpg": ("b 9",), "val4.jpg": ("a 4", "c 4")}
    assert by_file(load("coco", root=tmp_path, protocol="retrieval").test) == expected
    for path in ("val2017", "annotations/captions_val2017.json"):
        assert by_file(load_pairs(str(tmp_path / "coco" / path), None).test) == expected


def test_karpathys_restval_counts_as_training(tmp_path):
    images = [
        {"filepath": "val2014", "filename": f"{split}.jpg", "split": split, "sentences": [{"raw": split}]}
        for split in ("train", "restval", "val", "test")
    ]
    write_images(tmp_path / "val2014", [image["filename"] for image in images])
    write_text(tmp_path / "dataset_coco.json", json.dumps({"images": images}))
    task = load(tmp_path, protocol="retrieval")
    assert (task.train.captions, task.test.captions) == ([("train",), ("restval",)], [("test",)])
    assert load(tmp_path, protocol="retrieval", split="val").test.captions == [("val",)]


def test_a_caption_file_has_one_spelling_of_spaces_accents_and_splits(tmp_path):
    images = [
        {"filename": f"{number}.jpg", "split": split, "sentences": [{"raw": text}, {"raw": None}]}
        for number, (split, text) in enumerate(
            [("TRAIN", "a\u00a0cafe\u0301"), (" test ", " a\tcaf\u00e9\n")]
        )
    ]
    file = write_text(write_images(tmp_path, ["0.jpg", "1.jpg"]) / "own.json", json.dumps({"images": images}))
    task = load(file, protocol="retrieval")
    assert task.train.captions == task.test.captions == [("a caf\u00e9",)]
    write_text(file, file.read_text().replace("TRAIN", "trian"))
    assert "0.jpg has the split 'trian'" in refusal(file, protocol="retrieval")


def test_flickr_tokens_follow_the_split_lists(tmp_path):
    write_images(tmp_path / "Flicker8k_Dataset", ["a.jpg", "b.jpg"])
    text = tmp_path / "Flickr8k_text"
    write_text(text / "Flickr8k.lemma.token.txt", "a.jpg#0\tdog run\n")
    write_text(
        text / "Flickr8k.token.txt",
        "a.jpg#0\tDogs run\nb.jpg#0\tNo #1, yes\nb.jpg#1\tTwo\nc.jpg.1#0\tStray\n",
    )
    write_text(text / "Flickr_8k.trainImages.txt", "a.jpg\r\n")
    write_text(text / "Flickr_8k.testImages.txt", "b.jpg\r\n")
    task = load(tmp_path, protocol="retrieval")
    assert (by_file(task.train), by_file(task.test)) == (
        {"a.jpg": ("Dogs run",)},
        {"b.jpg": ("No #1, yes", "Two")},
    )


def write_construct_vl(root):
    pictures = [f"VG_100K/{number}.jpg" for number in range(60)]
    write_images(root / "vg", pictures)
    for number, file in enumerate(
        sorted({file for known in CATALOGUE.values() for file in known.checklist_files})
    ):
        records = [
            [name, {"POS": ["Cup ON table."], "NEG": ["cup under table"]}] for name in pictures[number:]
        ]
        write_text(root / "vl-checklist/data" / file, json.dumps(records))
    return load_profile("construct-vl", [f"benchmark.root={root}"]).benchmark


def test_construct_vl_splits_by_picture_across_its_tasks(tmp_path):
    tasks = load_stream(write_construct_vl(tmp_path)).tasks
    trained, scored = (
        set().union(*(identities(getattr(task, split)) for task in tasks)) for split in ("train", "test")
    )
    assert len(tasks) == 7 and len(trained) > 40 and not trained & scored
    assert tasks[0].test.captions[0] == ("cup on table", "cup under table")
    assert "split_file.pickle" in tasks[0].caveats[-1]


def test_construct_vl_follows_its_shipped_split(tmp_path):
    benchmark = write_construct_vl(tmp_path)
    listed = {f"VG_100K/{number}.jpg": 2 if number > 57 else 0 for number in range(60)}
    (tmp_path / "vl-checklist/split_file.pickle").write_bytes(pickle.dumps({"image_splits": listed}))
    spatial, size = load_stream(benchmark).tasks[:2]
    assert (list(by_file(spatial.test)), len(spatial.test), len(size.test)) == (["58.jpg", "59.jpg"], 2, 4)
    assert "BLIP" in spatial.caveats[-1]


def test_the_real_caption_sets_have_their_documented_counts(real_data):
    tasks = load_stream(benchmark_of("coco", "flickr8k", "ucm", root=real_data, protocol="retrieval")).tasks
    assert [(len(task.train), len(task.test)) for task in tasks] == [(77, 600), (132, 13), (176, 55)]
    assert sum(map(len, tasks[0].test.captions)) == 3003


def test_real_sugarcrepe_subsets_share_one_split_by_image(real_data):
    tasks = load_stream(load_profile("sugarcrepe", [f"benchmark.root={real_data}"]).benchmark).tasks
    assert [len(task.train) + len(task.test) for task in tasks] == [303, 125, 263, 39, 96, 337, 101]
    assert not any(identities(one.train) & identities(other.test) for one in tasks for other in tasks)


def test_a_checklist_without_its_images_says_where_it_looked(real_data):
    message = refusal("construct-spatial", root=real_data, protocol="concepts")
    assert "VG_100K/2361911.jpg" in message and str(real_data / "vg") in message
