"""Small datasets on disk, and short ways to load them."""

import io
import zlib
from functools import cache

import numpy as np
import pytest
from PIL import Image

from picca_engine.data.stream import load_stream
from picca_engine.errors import InputError
from picca_engine.settings.benchmark import BenchmarkSettings


def noise(seed, side=16):
    """The same pixels for the same text, and others for any other."""
    return np.random.default_rng(zlib.crc32(str(seed).encode())).integers(
        0, 256, (side, side, 3), dtype=np.uint8
    )


@cache
def png(seed, side=16):
    Image.fromarray(noise(seed, side)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_images(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if str(name).endswith(".png"):
            (folder / name).write_bytes(png(name))
        else:
            Image.fromarray(noise(name)).save(folder / name)
    return folder


def write_text(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode())
    return file


def write_class_folders(folder, classes=("cat", "dog"), each=10):
    return write_images(folder, [f"{name}/{number}.png" for name in classes for number in range(each)])


def write_split_folders(folder, splits=("train", "test"), classes=("cat", "dog")):
    return write_images(
        folder, [f"{split}/{name}/{n}.png" for split in splits for name in classes for n in range(5)]
    )


def write_rows(file, header, rows):
    """A CSV file, and the images in its first column."""
    write_images(file.parent, [row[0] for row in rows])
    return write_text(file, "".join(f"{','.join(map(str, row))}\n" for row in ([header], *rows)))


def caption_tasks(folder):
    """Each row also has a false caption, and each image a caption far beyond the context length."""
    tasks = []
    for name in ("red", "blue"):
        write_images(folder, [f"{name}/{number}.png" for number in range(20)])
        rows = [
            f"{name}/{number}.png,{name} {number} {text},not {number},{'train' if number < 8 else 'test'}\n"
            for number in range(20)
            for text in ("thing", "very " * 200)
        ]
        file = write_text(folder / f"{name}.csv", "image,caption,negative,split\n" + "".join(rows))
        tasks.append({"name": name, "path": str(file)})
    return tasks


def benchmark_of(*tasks, holdout=(), **keys):
    """A task is a catalogue name, a path, or a table of settings."""

    def entry(task):
        table = (
            {"name": task} if isinstance(task, str) else task if isinstance(task, dict) else {"path": task}
        )
        return {"name": "ours", **table, **({"path": str(table["path"])} if "path" in table else {})}

    keys |= {"root": str(keys["root"])} if "root" in keys else {}
    return BenchmarkSettings.model_validate(
        {"tasks": list(map(entry, tasks)), "holdout": list(map(entry, holdout)), **keys}
    )


def load(task, **keys):
    return load_stream(benchmark_of(task, **keys)).tasks[0]


def refusal(*tasks, **keys):
    with pytest.raises(InputError) as caught:
        load_stream(benchmark_of(*tasks, **keys))
    return str(caught.value)


def contents(task, split):
    """What a split holds, whatever its order and wherever it lies."""
    own = getattr(task, split)
    texts = [task.classes[label] for label in own.labels] if task.kind == "classes" else own.captions
    return sorted(zip((image.identity for image in own.images), texts, strict=True))


def identities(split):
    return {image.identity for image in split.images}
