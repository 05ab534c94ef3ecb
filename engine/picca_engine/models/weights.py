"""Matches a checkpoint's tensors with a model's. Each is used, or the load is refused by its name."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from torch import Tensor, nn

from picca_engine.errors import InputError
from picca_engine.models.checkpoint_files import read_checkpoint

Tensors = dict[str, Tensor]
# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing put around any module.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# What a training loop saves beside the weights.
_BOOKKEEPING = re.compile(
    r"optim|sched|scaler|rng|random_?state|loops|callbacks|h(yper_?)?param|history|(loss|losses|metrics?)$",
    re.IGNORECASE,
)
# Tables and sizes that a model works out for itself.
_DERIVED = re.compile(r"(.*\.)?(position_ids|attn_mask|input_resolution|context_length|vocab_size)")
MOST_NAMED = 3


def weights_in(file: Path, net: nn.Module, ignore: Sequence[str] | None) -> Tensors:
    """Reads a file's weights without their prefixes, from wherever in it most of the model's names lie."""
    read = read_checkpoint(file)
    stored = {_WRAPPERS.sub("", name): tensor for name, tensor in read.items()}
    if len(stored) < len(read):
        twice = Counter(_WRAPPERS.sub("", name) for name in read).most_common(1)[0][0]
        raise InputError(f"{file}: it holds {twice} under two prefixes; save one model's weights alone")
    stored = {name: stored[name] for name in not_ignored(stored, ignore)}
    wanted = net.state_dict().keys()
    prefixes = Counter(
        name[:cut]
        for name in stored
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", name)))
        if name[cut:] in wanted
    )
    if not prefixes:
        raise InputError(
            f"{file}: none of its tensors ({_some(stored) or 'it has none'}) has a name of the model's, such "
            f"as {next(iter(wanted))}; set model.name to the model that it was saved from"
        )
    prefix = prefixes.most_common(1)[0][0]
    weights = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
    # Where the weights lie at the top, so does the loop's state.
    top = () if prefix else [name for name in weights if name not in wanted and _is_bookkeeping(name)]
    outside = [
        name
        for name, tensor in stored.items()
        if not name.startswith(prefix)
        and not _is_bookkeeping(name)
        and (tensor.numel() > 1 or name.startswith("logit_"))
    ]
    refuse_unused(file, outside)
    return {name: weights[name] for name in not_ignored(weights, ignore) if name not in top}


def load_whole(net: nn.Module, weights: Mapping[str, Tensor], file: Path) -> None:
    state = net.state_dict()
    known = state.keys() | dict(net.named_buffers()).keys()
    unused = [name for name in weights if name not in known and not is_derived(name)]
    missing = [name for name in state if name not in weights and not name.endswith("num_batches_tracked")]
    refuse_missing(file, missing, unused)
    refuse_unused(file, unused)
    for name, tensor in state.items():
        stored = weights.get(name, tensor)
        if stored.shape != tensor.shape and not stored.numel() == tensor.numel() == 1:
            cause = "the tokenizer and configuration with its added tokens" if "token_emb" in name else ""
            raise InputError(
                f"{file}: {name} is {tuple(stored.shape)}, and the model's is {tuple(tensor.shape)}; "
                f"put {cause or 'the configuration that it was trained with'} beside it, or change model.name"
            )
        if tensor.is_floating_point() and not stored.is_floating_point():
            raise InputError(f"{file}: {name} is quantised to {stored.dtype}; use floating-point weights")
        state[name] = stored.reshape(tensor.shape)
    net.load_state_dict(dict(state))


def side_for(stored: Tensor, built: Tensor, side: int) -> int:
    """Returns the image size that a stored table of positions is for, if the `built` one is for `side`."""
    stored_grid, built_grid = (math.isqrt(table.shape[-2]) for table in (stored, built))
    same_extras = stored.shape[-2] - stored_grid**2 == built.shape[-2] - built_grid**2
    fits = same_extras and stored.shape[-1] == built.shape[-1]
    return side // built_grid * stored_grid if fits and stored_grid != built_grid else side


def is_derived(name: str) -> bool:
    return bool(_DERIVED.fullmatch(name))


def not_ignored(names: Iterable[str], ignore: Sequence[str] | None) -> list[str]:
    return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in ignore or ())]


def refuse_missing(source: Path | str, missing: Collection[str], unused: Collection[str] = ()) -> None:
    """Refuses a checkpoint that lacks tensors, which the libraries would fill with random values."""
    if missing:
        instead = f", and has {len(unused):,} others, such as {_some(unused)}" if unused else ""
        raise InputError(
            f"{source}: it lacks {len(missing):,} of the model's tensors, such as {_some(missing)}{instead}; "
            "use the weights of a whole model, of the kind that model.name names"
        )


def refuse_unused(source: Path | str, unused: Collection[str]) -> None:
    if not unused:
        return
    if any("lora_" in name for name in unused):
        way_out = "merge the adapter into the model before you save it"
    else:
        # A tower's name as a pattern would take its weights away too.
        patterns = sorted({re.sub(r"\..*", ".*", name) for name in unused})[:MOST_NAMED]
        if any(re.match(r"visual|text|transformer|vision", pattern) for pattern in patterns):
            patterns = sorted(unused)[:MOST_NAMED]
        listed = ", ".join(f'"{pattern}"' for pattern in patterns)
        way_out = f"if the model is whole without them, set model.ignore = [{listed}]"
    raise InputError(
        f"{source}: the model has no place for {len(unused):,} of its tensors, "
        f"such as {_some(unused)}; {way_out}"
    )


def _is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.search(name.partition(".")[0]))


def _some(names: Iterable[str]) -> str:
    return ", ".join(sorted(names)[:MOST_NAMED])
