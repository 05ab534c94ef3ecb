"""A model runs with the preprocessing that it was trained with, or is refused. Old runs keep theirs."""

import json
import string
from unittest.mock import Mock

import open_clip
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import picca_engine
from picca_engine.api.onnx_inputs import portable_tokenizer
from picca_engine.devices.placement import Placement
from picca_engine.errors import InputError, ignore_progress
from picca_engine.models.factory import build_frozen_model, build_model, check_model
from picca_engine.models.open_clip.backbone import OpenClipBackbone
from picca_engine.models.open_clip.loading import create_open_clip
from picca_engine.settings.loading import load_profile
from picca_engine.settings.profile import ModelSettings
from picca_engine.stored import read_json, write_json
from tests.formats.samples import _sealed_again
from tests.models import plain_user
from tests.support.engine import new_run, train
from tests.support.libraries import TOWER, VISION, letter_tokenizer
from tests.support.tiny import TINY_CLIP, write_digit_task, write_tiny_clip, write_tiny_profile

AWKWARD = [
    "a",
    "A Dog’s “best” friend, ‘Rex’ — the 1st…",
    "ＦＵＬＬ　ｗｉｄｔｈ １２ ｶﾞｷﾞ（＆）",
    "ﬁne ﬂour, oﬃce, Ĳssel",
    " Black &amp; white&#39;s &lt;b&gt; \u00a0snake_case\t\n",
    "\ufeffΟΔΟΣ Straße cafe\u0301 İ\x07 🦊",
]
PUBLISHED = [
    name
    for name in dict(open_clip.list_pretrained())
    if "vision_cfg" in (open_clip.get_model_config(name) or {})
]


class Hollow(nn.Module):
    """Is configured as an open_clip model is, and has one weight."""

    traits = open_clip.CLIP.traits
    logit_bias = None

    def __init__(self, vision_cfg, quick_gelu=False, **_):
        super().__init__()
        self.logit_scale = nn.Parameter(torch.ones(()))
        self.visual = nn.Module()
        self.visual.image_size = vision_cfg.get("image_size", 224)
        self.quick_gelu = quick_gelu


@pytest.fixture
def bare_file(tmp_path, monkeypatch):
    """A file that fits every name, as the library builds hollow models and fetches nothing."""
    for kind in ("CLIP", "CustomTextCLIP", "CoCa", "MaMMUT"):
        monkeypatch.setattr(open_clip.factory, kind, Hollow)
    monkeypatch.setattr(open_clip.factory, "download_pretrained", Mock())
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", Mock())
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", Mock(return_value=letter_tokenizer()))
    torch.save({"logit_scale": torch.ones(())}, tmp_path / "weights.pt")
    return str(tmp_path / "weights.pt")


@pytest.mark.filterwarnings("ignore:QuickGELU mismatch")
def test_a_bare_file_is_fed_as_every_published_tag_of_its_name_or_is_refused(bare_file):
    def fed(net, tokenizer):
        source = transformers.AutoTokenizer.from_pretrained.call_args
        return open_clip.get_model_preprocess_cfg(net), tokenizer(AWKWARD).tolist(), source

    refused = set()
    for name in PUBLISHED:
        settings = ModelSettings(name=name, pretrained=bare_file)
        try:
            unasked = fed(*create_open_clip(settings, ignore_progress))
        except InputError as error:
            assert "set model.preprocess to the tag" in str(error)
            refused.add(name)
        published = []
        for tag in open_clip.list_pretrained_tags_by_model(name):
            net = open_clip.create_model(name, tag, load_weights=False)
            published.append(fed(net, open_clip.get_tokenizer(name)))
            net, tokenizer = create_open_clip(
                settings.model_copy(update={"preprocess": tag}), ignore_progress
            )
            assert fed(net, tokenizer) == published[-1], (name, tag)
            assert net.quick_gelu >= open_clip.get_pretrained_cfg(name, tag).get("quick_gelu", False)
        if name in refused:
            assert published.count(published[0]) < len(published), name
        else:
            assert published == [unasked] * len(published), name
    assert len(PUBLISHED) > 100 and "ViT-L-14" in refused and "MobileCLIP2-S0" not in refused


def test_what_a_bare_file_is_taken_for_is_noted(bare_file):
    notes = []
    for name in ("ViT-B-16", "PE-Core-B-16", "RN50"):
        create_open_clip(ModelSettings(name=name, pretrained=bare_file), ignore_progress, notes.append)
    assert len(notes) == 2
    assert "as for PE-Core-B-16's tag meta" in notes[0] and 'model.preprocess = "openai"' in notes[1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "ViT-L-14", "pretrained": "/weights.pt", "preprocess": "opnai"}, "did you mean openai"),
        ({"name": "ViT-L-14", "pretrained": "openai", "preprocess": "dfn2b"}, "auto"),
        ({"name": "transformers:a/b", "pretrained": "own", "preprocess": "libary"}, "did you mean library"),
    ],
)
def test_a_wrong_preprocess_says_what_to_write(keys, message):
    with pytest.raises(InputError, match=f"model.preprocess is .*{message}"):
        check_model(ModelSettings(**keys), download=False)


def as_the_last_release_stored(run, export):
    """It preprocessed as `library` does, and had no such key."""
    text = run.profile_file.read_bytes().replace(b'preprocess = "library"\n', b"")
    run.profile_file.write_bytes(_sealed_again(text, ".toml", run.id))
    assert "preprocess =" not in run.profile_text()
    record = read_json(export / "export.json")
    del record["base"]["preprocess"]
    write_json(export / "export.json", record)


def train_and_export(folder, model, preprocess):
    profile = write_tiny_profile(folder, ("low",), model=model, monitor={"enabled": False})
    run = train(profile, "method.name=lora", "train.steps=1", f"model.preprocess={preprocess}")
    picca_engine.export(run.path, folder / "out")
    if preprocess == "library":
        as_the_last_release_stored(run, folder / "out")
    return run, folder / "out"


@pytest.mark.parametrize(
    ("preprocess", "mean"), [("auto", [0] * 3), ("library", open_clip.OPENAI_DATASET_MEAN)]
)
def test_a_run_on_a_bare_file_and_its_export_keep_their_normalisation(
    preprocess, mean, tmp_path, photos, monkeypatch
):
    tag = open_clip.get_pretrained_cfg("MobileCLIP2-S0", "dfndr2b")
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-tiny", TINY_CLIP)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "ViT-tiny", {"dfndr2b": tag})
    torch.save(open_clip.create_model("ViT-tiny").state_dict(), tmp_path / "a.pt")
    run, export = train_and_export(tmp_path, {"name": "ViT-tiny", "pretrained": "a.pt"}, preprocess)
    assert json.loads((export / "open_clip_config.json").read_text())["preprocess_cfg"]["mean"] == list(mean)
    served = plain_user.embeddings(photos, **plain_user.load(f"local-dir:{export}"))[0]
    for model in (picca_engine.load_model(run.path), picca_engine.load_checkpoint(export)):
        assert_close(model.embed_images(photos), served)


def write_siglip2(folder, **options):
    """A SiglipModel with Gemma's tokenizer, which ignores do_lower_case."""
    words = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", ".", *string.ascii_letters]
    options |= {"add_bos_token": False, "add_eos_token": True, "model_input_names": ["input_ids"]}
    vocabulary = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.GemmaTokenizer(vocabulary, [], padding_side="right", **options)
    text = TOWER | {"vocab_size": len(words), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    transformers.SiglipModel(
        transformers.SiglipConfig(text_config=text, vision_config=VISION)
    ).save_pretrained(folder)
    images = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    transformers.SiglipProcessor(images, tokenizer).save_pretrained(folder)
    return {"name": f"transformers:{folder}", "pretrained": "own"}


def ignores_case(model):
    return torch.allclose(*model.embed_texts(["Red Fox", "red fox"]), atol=1e-6)


@pytest.mark.parametrize("preprocess", ["auto", "library"])
def test_siglip_2_lowers_texts_in_new_runs_and_their_exports(preprocess, tmp_path):
    model = write_siglip2(tmp_path / "base", do_lower_case=True)
    run, export = train_and_export(tmp_path, model, preprocess)
    tokenizer = transformers.AutoProcessor.from_pretrained(export).tokenizer
    lowered = [
        ignores_case(picca_engine.load_model(run.path)),
        ignores_case(picca_engine.load_checkpoint(export)),
        tokenizer("Red Fox") == tokenizer("red fox"),
    ]
    assert lowered == [preprocess == "auto"] * 3
    assert tokenizer("red fox") == transformers.AutoTokenizer.from_pretrained(tmp_path / "base")("red fox")
    write_digit_task(tmp_path / "data/high", (6, 7))
    (tmp_path / "later.toml").write_text("[[benchmark.tasks]]\nname = 'later'\npath = 'data/high'")
    assert new_run(tmp_path / "later.toml", parent=run.path).profile().model.preprocess == preprocess


@pytest.mark.parametrize(
    ("options", "strict", "lowers"),
    [({}, True, True), ({"do_lower_case": False}, True, False), ({"do_lower_case": True}, False, False)],
)
def test_siglip_2_keeps_capitals_only_on_request(options, strict, lowers, tmp_path):
    settings = ModelSettings(**write_siglip2(tmp_path, **options), strict=strict)
    tokens, _ = build_frozen_model(settings, Placement()).backbone.tokenize(["Fox", "fox"])
    assert torch.equal(*tokens) == lowers


def test_models_that_differ_only_in_activation_or_cleaning_share_no_cache(tmp_path):
    keys = set()
    canonical = TINY_CLIP["text_cfg"] | {"tokenizer_kwargs": {"clean": "canonicalize"}}
    profile = write_tiny_profile(tmp_path, ("low",))
    for changes in ({}, {"quick_gelu": False}, {"text_cfg": canonical}):
        write_tiny_clip(tmp_path / "model", TINY_CLIP | changes)
        keys.add(tuple(build_model(load_profile(profile), Placement()).features_key))
    assert len(keys) == 3


@pytest.mark.parametrize("clean", ["lower", "canonicalize", "whitespace"])
def test_the_onnx_tokenizer_cleans_texts_as_open_clip_does(clean, tmp_path):
    if clean == "lower":
        tokenizer = open_clip.get_tokenizer("ViT-B-16")
    else:
        letter_tokenizer().save_pretrained(tmp_path)
        tokenizer = open_clip.tokenizer.HFTokenizer(tmp_path, clean=clean)
    backbone = Mock(OpenClipBackbone, tokenizer=tokenizer)
    portable = portable_tokenizer(backbone, tmp_path, ["a"], tokenizer(["a"]).numpy())
    reloaded = type(portable).from_str(portable.to_str())
    assert [encoding.ids for encoding in reloaded.encode_batch(AWKWARD)] == tokenizer(AWKWARD).tolist()
