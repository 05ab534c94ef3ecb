"""An open_clip transformer of which one token is read: an image's first, or a text's last."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from picca_engine.devices.placement import Placement, without_autocast
from picca_engine.devices.recording import Recorder
from picca_engine.models.adapters import Adapters
from picca_engine.models.hooks import Hooks, PassiveHook
from picca_engine.models.open_clip.blocks import FusedBlocks, is_standard
from picca_engine.models.taps import mean_patch, split_means, tapped_depths, with_means

# It shares no factor with the usual grids of patches, so every column is met.
PATCH_STRIDE = 3


class PooledTower:
    """A tower that is read at one token. Only a text tower has a causal `mask`, and is given lengths."""

    def __init__(self, transformer: Any, mask: Callable[[int], Tensor] | None = None) -> None:
        self._transformer = transformer
        self._mask = mask
        self._blocks = list(transformer.resblocks)
        self._fused: dict[range, FusedBlocks] = {}
        self._recorder: Recorder | None = None
        self.cut = 0
        """How many blocks belong to the frozen stage."""
        self._taps = [] if mask else tapped_depths(len(self._blocks))

    def tune(self, adapters: Adapters, placement: Placement, recorder: Recorder, adapted: int) -> None:
        """Fuses blocks, and moves all but the last `adapted` into the frozen stage, unless that is 0."""
        count = len(self._blocks)
        last = self._blocks[-1]
        self._outer_hooks = Hooks([self._transformer])
        self._all_hooks = Hooks(self._transformer.modules())
        # An MLP takes each token alone, so a hook there cannot tell that only one is computed.
        self._attention_hooks = Hooks([last, last.ln_1, *last.attn.modules()] if is_standard(last) else [])
        self.cut = max(count - adapted, 0) if adapted else 0
        spans = [range(count)] if placement.saves_launches else self._pieces(0, count - 1)
        fuses = placement.saves_launches or placement.precision != "fp32"
        self._recorder = recorder
        self._fused = {}
        for span in spans if fuses and all(map(is_standard, self._blocks)) else ():
            blocks = [self._blocks[index] for index in span]
            # Prompts share their first tokens, and with them bf16's rounding: no batch averages it out.
            fine = self._mask and placement.precision == "bf16" and hasattr(blocks[-1].attn.q_proj, "lora_A")
            self._fused[span] = FusedBlocks(blocks, adapters, torch.float32 if fine else placement.dtype)

    @property
    def whole(self) -> FusedBlocks | None:
        """All blocks in their fused form, where they can run so."""
        return self._usable(range(len(self._blocks)))

    def lower(self, hidden: Tensor) -> Tensor:
        """Runs the frozen stage. The mean patch at each tap inside it follows."""
        means = []
        for span in self._pieces(0, self.cut):
            means += [mean_patch(hidden)] if span.start in self._taps else []
            hidden = self._through(span, hidden)
        return with_means(hidden, means)

    def upper(self, hidden: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Runs the blocks above the frozen stage: (n, L, width) -> (n, width)."""
        hidden = self._unpacked(hidden)[0]
        if lengths is None and (whole := self.whole):
            recompute = self._transformer.grad_checkpointing
            return whole(hidden, first_only=True, recompute=recompute, recorder=self._recorder)[:, 0]
        if not self.cut and self._outer_hooks.exist():
            return _read(self._transformer(hidden, attn_mask=self._mask_for(hidden)), lengths)
        if self.whole:
            return _read(self._through(range(len(self._blocks)), hidden), lengths)
        for span in self._pieces(self.cut, len(self._blocks) - 1):
            hidden = self._through(span, hidden)
        return self._last(hidden, lengths)

    @property
    def has_last_stage(self) -> bool:
        return is_standard(self._blocks[-1])

    def last_inputs(self, hidden: Tensor) -> Tensor:
        """Returns an image's token and what each head of the last block gathers for it, side by side."""
        token, gathered = _gathered(self._blocks[-1], self._below_last(hidden), None, is_watched=False)
        return torch.cat([token, gathered.flatten(1)], dim=1)

    def last_patches(self, hidden: Tensor) -> Tensor:
        """Returns a sample of the patches that the last block attends to, (n, patches, width)."""
        with without_autocast(hidden.device):
            return self._blocks[-1].ln_1(self._below_last(hidden)[:, 1::PATCH_STRIDE].float())

    def regathered(self, inputs: Tensor, patches: Tensor, counts: Tensor) -> Tensor:
        """Returns the heads' part of `last_inputs`, had each row `counts` of these `last_patches`."""
        block = self._blocks[-1]
        token = block.ln_1(inputs[:, : patches.shape[1]])[:, None]
        readers = _readers(block.attn, token[:, 0])
        scores = [readers @ token.mT, readers @ patches.T + (PATCH_STRIDE * counts).log()[:, None]]
        weights = torch.cat(scores, dim=2).softmax(dim=2)
        return functional.pad(
            (weights[..., :1] * token + weights[..., 1:] @ patches).flatten(1), (token.shape[2], 0)
        )

    def _below_last(self, hidden: Tensor) -> Tensor:
        hidden = self._unpacked(hidden)[0]
        for span in self._pieces(self.cut, len(self._blocks) - 1):
            hidden = self._through(span, hidden)
        return hidden

    def last_stage(self, inputs: Tensor) -> Tensor:
        """Runs the rest of the last block on `last_inputs`."""
        block = self._blocks[-1]
        rows = inputs.unflatten(1, (1 + block.attn.heads, -1))
        return _attended(block, rows[:, 0], rows[:, 1:])

    def tapped(self, hidden: Tensor) -> list[Tensor]:
        """Returns what `upper` does, and then the mean patch at each tap."""
        hidden, means = self._unpacked(hidden)
        means += [mean_patch(hidden)] if self.cut in self._taps else []
        for span in self._pieces(self.cut, len(self._blocks) - 1):
            hidden = self._through(span, hidden)
            means.append(mean_patch(hidden))
        return [self._last(hidden, None), *means]

    def packed(self, hidden: Tensor, mask: Tensor) -> Tensor:
        """Runs a `whole` tower on rows of several texts each, which `mask` keeps apart."""
        fused = self._fused[range(len(self._blocks))]
        return fused(
            hidden, mask=mask, recompute=self._transformer.grad_checkpointing, recorder=self._recorder
        )

    def _pieces(self, start: int, stop: int) -> list[range]:
        """Cuts a range of blocks at the taps and at the end of the frozen stage."""
        ends = sorted(end for end in {start, stop, self.cut, *self._taps} if start <= end <= stop)
        return [range(*pair) for pair in pairwise(ends)]

    def _unpacked(self, hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
        return split_means(hidden, sum(tap < self.cut for tap in self._taps))

    def _last(self, hidden: Tensor, lengths: Tensor | None) -> Tensor:
        last = self._blocks[-1]
        if not is_standard(last) or self._attention_hooks.exist(but=PassiveHook):
            return _read(self._call(last, hidden, attn_mask=self._mask_for(hidden)), lengths)
        return self._call(_one_token, last, hidden, lengths, self._attention_hooks.exist())

    def _usable(self, span: range) -> FusedBlocks | None:
        fused = self._fused.get(span)
        if fused is None or self._all_hooks.exist() or any(weight.requires_grad for weight in fused.frozen):
            return None
        return fused

    def _through(self, span: range, hidden: Tensor) -> Tensor:
        if fused := self._usable(span):
            return fused(
                hidden, causal=self._mask is not None, recompute=self._transformer.grad_checkpointing
            )
        for index in span:
            hidden = self._call(self._blocks[index], hidden, attn_mask=self._mask_for(hidden))
        return hidden

    def _mask_for(self, hidden: Tensor) -> Tensor | None:
        return self._mask(hidden.shape[1]) if self._mask else None

    def _call(self, block: Callable[..., Tensor], *inputs: Any, **keywords: Any) -> Tensor:
        if self._transformer.grad_checkpointing:
            return checkpoint(block, *inputs, use_reentrant=False, **keywords)
        return block(*inputs, **keywords)


def _read(hidden: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return hidden[:, 0]
    return hidden[torch.arange(hidden.shape[0], device=hidden.device), lengths - 1]


def _one_token(block: Any, hidden: Tensor, lengths: Tensor | None, is_watched: bool) -> Tensor:
    """Computes a block's output for one token, forming no key or value. That makes fp32 cheap.

    q·(Wx) is (Wᵀq)·x, and a mean of Wx is W of the mean. The keys' bias shifts all scores alike.
    """
    return _attended(block, *_gathered(block, hidden, lengths, is_watched))


def _gathered(block: Any, hidden: Tensor, lengths: Tensor | None, is_watched: bool) -> tuple[Tensor, Tensor]:
    """Returns the token, (n, width), and each head's weighted mean of all tokens, (n, heads, width)."""
    with without_autocast(hidden.device):
        attention = block.attn
        hidden = hidden.float()
        normed = block.ln_1(hidden)
        scores = _readers(attention, _read(normed, lengths)) @ normed.transpose(1, 2)
        if lengths is not None:
            padding = torch.arange(hidden.shape[1], device=hidden.device) >= lengths[:, None, None]
            scores = scores.masked_fill(padding, -torch.inf)
        gathered = scores.softmax(dim=-1) @ normed
        if is_watched:
            # A passive hook is shown what q reads, and what each head passes through v.
            attention.v_proj(torch.cat([_read(normed, lengths)[:, None], gathered], dim=1))
        return _read(hidden, lengths), gathered


def _readers(attention: Any, token: Tensor) -> Tensor:
    """Returns each head's Wᵀq for a normalised token, (n, heads, width)."""
    query = attention.q_proj(token).unflatten(-1, (attention.heads, -1))
    keys = _weight(attention.k_proj).unflatten(0, (attention.heads, -1))
    return torch.einsum("nhd,hdw->nhw", query * query.shape[-1] ** -0.5, keys)


def _attended(block: Any, token: Tensor, gathered: Tensor) -> Tensor:
    with without_autocast(token.device):
        attention = block.attn
        values = _weight(attention.v_proj).unflatten(0, (attention.heads, -1))
        attended = torch.einsum("nhw,hdw->nhd", gathered, values)
        token = token + attention.out_proj(attended.flatten(1) + attention.v_proj.bias)
        return token + block.mlp(block.ln_2(token))


def _weight(layer: Any) -> Tensor:
    if getattr(layer, "merged", True):
        return layer.weight
    up, down = layer.lora_B["default"].weight, layer.lora_A["default"].weight
    return layer.weight + layer.scaling["default"] * up @ down
