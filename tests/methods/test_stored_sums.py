"""No tensor of a run or an export gives a training image's features away, or spans its images exactly."""

import itertools
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import tomli_w
import torch
from PIL import Image
from torch.nn import functional

import picca_engine
from picca_engine.batches.feed import Feed
from picca_engine.batches.images import ImageReader
from picca_engine.data.stream import load_stream
from picca_engine.devices.choosing import choose_placement
from picca_engine.errors import ignore_progress
from picca_engine.methods.layer_inputs import watching_inputs
from picca_engine.methods.picca.memory import SecondMoment, input_roots, task_inputs
from picca_engine.models.factory import build_model
from tests.support.engine import train
from tests.support.steps import quickly
from tests.support.tiny import DIGITS, TINY_CLIP, write_tiny_clip

# Wide enough that a few dozen images do not fill it.
WIDE_CLIP = TINY_CLIP | {"embed_dim": 64, "vision_cfg": TINY_CLIP["vision_cfg"] | {"width": 80}}
RIDGE = ("head.name=ridge", "head.features=200")
RECIPES = {"picca": (), "picca-paper": RIDGE, "keeplora": ()}
# In units of the distance that images have which were not trained on. Rounding is a hundredth of it.
NEAREST = 0.05
OTHERS = 8


def write_task(folder, first_class, sizes):
    """Each class is a pattern under heavy noise. Its test images stand for those not trained on."""
    for label, size in enumerate(sizes, first_class):
        rng = np.random.default_rng(label)
        pattern = rng.uniform(0, 100, (4, 4, 3))
        for number in range(size + OTHERS):
            coarse = np.kron(pattern + rng.uniform(0, 100, pattern.shape), np.ones((8, 8, 1)))
            place = folder / ("train" if number < size else "test") / DIGITS[label]
            place.mkdir(parents=True, exist_ok=True)
            pixels = coarse + rng.uniform(0, 50, coarse.shape)
            Image.fromarray(pixels.astype("uint8")).save(place / f"{number}.png")
    return {"name": folder.name, "path": str(folder)}


def write_profile(folder, size):
    """In the second task, a class of that size could be had by taking the other one from a total."""
    tasks = [write_task(folder / "first", 0, [size] * 2), write_task(folder / "second", 2, [size, 16])]
    profile = {
        "model": write_tiny_clip(folder / "model", WIDE_CLIP),
        "lora": {"blocks": 1, "rank": 16},
        "benchmark": {"protocol": "incremental", "tasks": tasks},
        # The model hardly moves, so the attack knows exactly the features that the run has summed.
        "train": {"steps": 3, "batch_size": 8, "device": "cpu", "learning_rate": 1e-9},
        "checkpoint": {"every_seconds": 0, "keep": 4},
        "monitor": {"enabled": False},
    }
    (folder / "run.toml").write_text(tomli_w.dumps(profile))
    return folder / "run.toml"


def stored_tensors(*folders):
    files = [file for folder in folders for file in sorted(folder.rglob("*.safetensors"))]
    return [pair for file in files for pair in safetensors.torch.load_file(file).items()]


def matrices(tensors):
    """Each stored matrix, and what a task has added to it."""
    versions = defaultdict(list)
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.ndim > 1 and 0 < tensor.numel() < 1e6:
            matrix = tensor.flatten(0, -2).double()
            if not any(matrix.equal(known) for known in versions[name]):
                versions[name].append(matrix)
    for name, group in versions.items():
        yield from ((name, matrix) for matrix in group)
        squares = [matrix @ matrix.T if "guard." in name else matrix for matrix in group]
        for earlier, later in itertools.combinations(squares, 2):
            if earlier.shape == later.shape:
                yield f"{name}, less its earlier self", later - earlier


def span(rows):
    """Orthonormal rows. An even floor under a second moment hides nothing, so it is taken away."""
    _, sizes, directions = torch.linalg.svd(rows, full_matrices=False)
    floor = sizes[-1] if rows.shape[0] == rows.shape[1] else 0
    return directions[sizes - floor > 1e-6 * sizes[0]]


class Attack:
    """It has the base model, every training image and others like them, and the class names."""

    @torch.no_grad()
    def __init__(self, run):
        profile = run.profile()
        model, tasks = (
            build_model(profile, choose_placement(profile.train)),
            load_stream(profile.benchmark).tasks[:2],
        )
        reader = ImageReader(model, profile, ignore_progress)
        sources = [image for task in tasks for image in task.train.images]
        self.trained = len(sources)
        sources += [image for task in tasks for image in task.test.images]
        features = torch.cat([chunk for _, chunk in reader.chunks(sources, "", cached=False)])
        spaces = defaultdict(list)
        with watching_inputs(model.adapters, lambda name, x: spaces[name].append(x), every_token=False):
            spaces["embedding"].append(model.embed_images(features)[:, None])
        spaces["head"].append(model.head_features(features)[:, None])
        self.spaces = {name: torch.cat(parts).double() for name, parts in spaces.items()}
        self.layers = [space for name, space in self.spaces.items() if name not in ("embedding", "head")]
        self.labels = torch.tensor([2 * at + y for at, task in enumerate(tasks) for y in task.train.labels])
        feeds = [Feed(task, 0, 1, [], reader, profile) for task in tasks]
        self.prompts = torch.cat([feed.phrases.bank.embed_all() for feed in feeds]).double()

    def leaks(self, *folders):
        tensors, spaces = stored_tensors(*folders), list(self.spaces.values())
        if (expansion := dict(tensors).get("head.expansion")) is not None:
            spaces.append((self.spaces["embedding"] @ expansion.double()).relu())
        leaks = set()
        for name, matrix in matrices(tensors):
            for rows in (matrix, matrix.T):
                fitting = [space for space in spaces if rows.shape[1] == space.shape[2] and rows.any()]
                directions = span(rows) if fitting else None
                if any(self._recovers(rows, space) for space in fitting):
                    leaks.add(f"{name} holds an image")
                if any(self._spans(directions, space) for space in fitting):
                    leaks.add(f"{name} spans an image")
        return sorted(leaks)

    def _recovers(self, rows, space):
        if len(rows) == self.prompts.shape[1]:
            rows = torch.cat([rows, *(torch.linalg.pinv(self.prompts[:n].T) @ rows for n in (2, 4))])
        cosines = functional.normalize(space[:, 0]) @ functional.normalize(rows, eps=1e-30).T
        return self._stands_out((1 - cosines.square().amax(dim=1)).clamp(min=0).sqrt())

    def _spans(self, directions, space):
        """A centred moment needs its mean too, so the attack is given the classes' or the first task's.

        It gets no mean that the run lacks and that leaves a single image when it is taken from a stored one:
        none of the second task, and none of a layer's inputs, whose moments are not centred.
        """
        if len(directions) >= space.shape[2] - 4:
            return False
        bases, trained = [directions], space[: self.trained, 0]
        if not any(space is inputs for inputs in self.layers):
            groupings = ([self.labels == label for label in range(4)], [self.labels < 2])
            means = ([trained[group].mean(0) for group in groups if group.sum() > 1] for groups in groupings)
            bases = [
                span(torch.vstack([directions, *(mean / mean.norm() for mean in some)])) for some in means
            ]
        return any(
            self._stands_out((space - space @ basis.T @ basis).norm(dim=2).mean(dim=1))
            for basis in bases
            if len(basis) < space.shape[2] - 4
        )

    def _stands_out(self, distances):
        """Against the other images of its own class, as a sum may well tell classes apart."""
        others = distances[self.trained :].unflatten(0, (-1, OTHERS)).median(dim=1).values
        return bool((distances[: self.trained] < NEAREST * others[self.labels]).any())


@pytest.fixture(scope="module")
def profiles(tmp_path_factory):
    return {size: write_profile(tmp_path_factory.mktemp("sums"), size) for size in (1, 2, 5, 16, 200)}


def trained(profile, method):
    return train(profile, *quickly(profile, method), *RECIPES[method])


@pytest.mark.parametrize("size", [1, 2, 5, 16, 200])
@pytest.mark.parametrize("method", RECIPES)
def test_no_tensor_of_a_run_or_its_export_holds_or_spans_a_training_image(profiles, tmp_path, method, size):
    run = trained(profiles[size], method)
    picca_engine.export(run.path, tmp_path / "export")
    assert Attack(run).leaks(run.path, tmp_path / "export") == []
    # Its small classes are served all the same, as they were scored.
    files = sorted(profiles[size].parent.glob("second/test/*/*.png"))
    model = picca_engine.load_checkpoint(tmp_path / "export")
    answers = [model.classes[best] for best in model.classify(files).argmax(dim=1)]
    hits = [answer == file.parent.name for answer, file in zip(answers, files, strict=True)]
    assert len(model.classes) == 4 and 100 * np.mean(hits) == pytest.approx(run.summary()["matrix"][-1][-1])
    of_batches = ("optimiser.", "running.")
    names = [name for name, _ in stored_tensors(run.path) if name.startswith(of_batches)]
    assert [name for name in names if not name.startswith("running.target.")] == []


def guard_of(inputs):
    """The root that the guard would store for a layer with these inputs, (images, tokens, width)."""
    moment, generator = SecondMoment(), torch.Generator().manual_seed(0)
    for chunk in inputs.split(16):
        moment.add(chunk)
    moment.thin(len(inputs), generator)
    root = moment.root(256, None, generator).double()
    # The other columns are rounding noise.
    return root[:, root.norm(dim=0) > 3e-3]


def usual_inputs(images, tokens, width=96):
    """They lie near a subspace, and leave the first axis nearly empty."""
    noise = torch.randn(images, tokens, width, generator=torch.Generator().manual_seed(0))
    return noise * (0.01 + 0.8 ** torch.arange(width).flip(0))


@pytest.mark.parametrize(("images", "tokens"), [(64, 1), (96, 1), (200, 1), (24, 3), (64, 17)])
def test_a_lone_outlier_gets_no_direction_in_the_guard_however_many_rows_a_layer_has(images, tokens):
    inputs = usual_inputs(images, tokens)
    inputs[7, :, 0] += 30
    basis, outlier = span(guard_of(inputs).T), inputs[7, 0].double()
    assert len(basis) >= images // 4 - 1
    assert (outlier - outlier @ basis.T @ basis).norm() > 0.9 * outlier.norm()


def test_without_an_outlier_the_guard_keeps_the_leading_directions():
    inputs = usual_inputs(200, 1)
    root, rows = guard_of(inputs), inputs[:, 0].double()
    assert len(span(root.T)) == 50
    torch.testing.assert_close(root @ root.T, rows.T @ rows / 200, atol=1e-3, rtol=0)


def test_copies_of_an_image_count_once_in_the_guard(workbench):
    feed = workbench("lora").feed_of(0)
    features = torch.cat(list(feed.some_images(24, "")))
    roots = []
    for chunks in ([features], [features, features[:1].expand(9, *features.shape[1:])]):
        feed.some_images = lambda *_, chunks=chunks: iter(chunks)
        roots.append(input_roots({}, task_inputs(feed, 99, ""), 8, 0))
    torch.testing.assert_close(*roots)


@pytest.mark.parametrize(
    ("method", "leaking"),
    [
        ("picca", ["head.means", "head.scatter", "boundary.tv", "guard."]),
        ("picca-paper", ["head.targets", "head.gram", "certificate.vv"]),
        ("keeplora", []),
    ],
)
def test_continuing_a_run_from_before_the_rule_carries_none_of_its_leaks(profiles, tmp_path, method, leaking):
    from picca_engine.geometry import sums

    # Imported now, or the engine would keep the patched limits.
    from picca_engine.process import set_up  # noqa: F401

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"FEWEST_IMAGES": 1, "IMAGES_PER_DIRECTION": 1, "MOST_LEVERAGE": 2}.items():
            patch.setattr(sums, name, value)
        patch.setattr("picca_engine.training.learner.RULE", "unmarked")
        parent = trained(profiles[1], method)
    attack = Attack(parent)
    assert [name for name in leaking if name not in str(attack.leaks(parent.path))] == []
    later = {"benchmark": {"tasks": [write_task(tmp_path / "third", 4, [6, 6])]}}
    (tmp_path / "later.toml").write_text(tomli_w.dumps(later))
    run = train(tmp_path / "later.toml", parent=parent.path)
    # The adapters are the model itself, which a continued run must begin with.
    assert [leak for leak in attack.leaks(run.path) if "lora_A" not in leak and "kept_down" not in leak] == []
    assert run.summary()["before"][:2] == parent.summary()["matrix"][-1]
    assert "are dropped from them" in str(list(picca_engine.read_run(run.path).events("notice")))
