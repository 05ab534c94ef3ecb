"""open_clip's standard transformer blocks in few, large kernels.

On a GPU, a step through peft's layers is spent on launching kernels and on passes over memory. Here q, k
and v are one product, each adapter is added to its weight before the product instead of to the activations
after it, and frozen weights are cast once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from open_clip.transformer import LayerNorm, ResidualAttentionBlock, Transformer
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.compute.recording import Recording, Tensors
from picca_engine.models.shortcuts import SLOPE, LeanQuickGelu, is_hooked
from picca_engine.models.split_attention import SplitAttention


class _Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


def _stamp(parameters: Sequence[Tensor]) -> object:
    """Changes when one of them is written to or swapped."""
    return [(one.data_ptr(), one._version) for one in parameters]


class _Cast:
    """Parameters joined, scaled and cast. Made again only when one of them has changed."""

    def __init__(self, parameters: Sequence[Tensor], factor: float = 1.0) -> None:
        self._parameters, self._factor = parameters, factor
        self._stamp: object = None

    def __call__(self, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling():
            return self._make(dtype)
        stamp = dtype, _stamp(self._parameters)
        if stamp != self._stamp:
            # Holding the storages keeps their addresses from reuse.
            self._stamp, self._sources = stamp, [one.detach() for one in self._parameters]
            self._made = self._make(dtype)
        return self._made

    def _make(self, dtype: torch.dtype) -> Tensor:
        return (self._factor * torch.cat(list(self._parameters))).to(dtype)


class _Products:
    """One kind of product in every block. A block's `layers` read the same input."""

    def __init__(
        self, name: str, blocks: Sequence[Sequence[Any]], factor: float = 1.0, bias_factor: float = 1.0
    ) -> None:
        # Adapters sit in a tower's last blocks.
        frozen = [layers for layers in blocks if not hasattr(layers[0], "lora_A")]
        self._adapted = [layer for layers in blocks[len(frozen) :] for layer in layers]
        self._name, self._adapted_blocks, self._factor = name, len(blocks) - len(frozen), factor
        self._frozen = [_Cast([layer.weight for layer in layers], factor) for layers in frozen]
        self._biases = _Cast([layer.bias for layers in blocks for layer in layers], bias_factor)
        self._bases = [layer.weight for layer in self._adapted]
        self._ups = [layer.lora_B["default"].weight for layer in self._adapted]
        self._downs = [layer.lora_A["default"].weight for layer in self._adapted]

    def factors(self) -> Tensors:
        """The stacked adapters, if any are on."""
        if not self._adapted or self._adapted[0].disable_adapters:
            return {}
        return {f"{self._name} up": torch.stack(self._ups), f"{self._name} down": torch.stack(self._downs)}

    def __call__(self, dtype: torch.dtype, factors: Tensors) -> list[_Affine]:
        weights = [*(cast(dtype) for cast in self._frozen), *self._merged(dtype, factors)]
        return list(map(_Affine, weights, self._biases(dtype).chunk(len(weights))))

    def _merged(self, dtype: torch.dtype, factors: Tensors) -> Sequence[Tensor]:
        if not self._adapted:
            return ()
        weights = torch.stack(self._bases)
        if f"{self._name} up" in factors:
            up, down = factors[f"{self._name} up"], factors[f"{self._name} down"]
            weights.baddbmm_(up, down, alpha=self._adapted[0].scaling["default"])
        weights = weights if self._factor == 1 else self._factor * weights
        return weights.to(dtype).view(self._adapted_blocks, -1, weights.shape[-1]).unbind()


class _Norms:
    def __init__(self, norms: Sequence[Any]) -> None:
        self._count = len(norms)
        self._casts = _Cast([norm.weight for norm in norms]), _Cast([norm.bias for norm in norms])

    def __call__(self, dtype: torch.dtype) -> list[_Affine]:
        return list(map(_Affine, *(cast(dtype).chunk(self._count) for cast in self._casts)))


class PackedBlocks:
    """Made once the adapters are in. It reads the modules' own parameters, so it follows every change."""

    def __init__(self, transformer: Any) -> None:
        self._transformer, self._modules = transformer, list(transformer.modules())
        blocks = list(transformer.resblocks)
        self._heads, self._eps = blocks[0].attn.heads, blocks[0].ln_1.eps
        # x σ(ax) is SiLU(ax) / a, and the weights on either side can carry a.
        quick = isinstance(blocks[0].mlp.gelu, LeanQuickGelu)
        self._activation: Callable[[Tensor], Tensor] = functional.silu if quick else blocks[0].mlp.gelu
        slope = SLOPE if quick else 1.0
        self._norms = _Norms([one.ln_1 for one in blocks]), _Norms([one.ln_2 for one in blocks])
        self._products = (
            _Products("qkv", [(one.attn.q_proj, one.attn.k_proj, one.attn.v_proj) for one in blocks]),
            _Products("out", [(one.attn.out_proj,) for one in blocks]),
            _Products("widen", [(one.mlp.c_fc,) for one in blocks], slope, slope),
            _Products("narrow", [(one.mlp.c_proj,) for one in blocks], 1 / slope),
        )
        self._frozen = [parameter for parameter in transformer.parameters() if not parameter.requires_grad]
        self.recording: Recording | None = None
        self._recorded_case: object = None
        self._may_record = False

    @contextmanager
    def recording_once(self) -> Iterator[None]:
        """The first pass with gradients in this block replays a CUDA graph."""
        self._may_record = True
        try:
            yield
        finally:
            self._may_record = False

    @property
    def usable(self) -> bool:
        thawed = any(parameter.requires_grad for parameter in self._frozen)
        return not (thawed or self._transformer.grad_checkpointing or is_hooked(self._modules))

    def __call__(self, hidden: Tensor, *, causal: bool = False, first_only: bool = False) -> Tensor:
        """(n, L, width). With `first_only`, the last block computes the first token alone."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        compute = partial(self._compute, dtype=dtype, causal=causal, first_only=first_only)
        with torch.autocast(device, enabled=False):
            factors = {name: value for one in self._products for name, value in one.factors().items()}
            inputs = {"hidden": hidden, **factors}
            if not (self._may_record and factors and torch.is_grad_enabled()):
                return compute(inputs)[0]
            self._may_record = False
            case = hidden.shape, hidden.requires_grad, compute.keywords, _stamp(self._frozen)
            if self.recording is None or case != self._recorded_case:
                # The old one goes first, as each holds a step's activations.
                self.recording = None
                self.recording, self._recorded_case = Recording(compute, inputs), case
            return self.recording(inputs)[0]

    def _compute(
        self, inputs: Tensors, dtype: torch.dtype, causal: bool, first_only: bool
    ) -> tuple[Tensor, None]:
        hidden = inputs["hidden"]
        norms = [one(hidden.dtype) for one in self._norms]
        *lower, last = zip(*norms, *(one(dtype, inputs) for one in self._products), strict=True)
        for block in lower:
            hidden = self._block(hidden, block, causal, False)
        return self._block(hidden, last, causal, first_only), None

    def _block(self, hidden: Tensor, block: Sequence[_Affine], causal: bool, first_only: bool) -> Tensor:
        first_norm, second_norm, qkv, out, widen, narrow = block
        packed = self._after_norm(hidden, first_norm, qkv).unflatten(-1, (3, self._heads, -1))
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
        if first_only:
            q, hidden = q[:, :, :1], hidden[:, :1]
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        hidden = hidden + functional.linear(attended.transpose(1, 2).flatten(2), *out)
        wide = self._activation(self._after_norm(hidden, second_norm, widen))
        return hidden + functional.linear(wide, *narrow)

    def _after_norm(self, hidden: Tensor, norm: _Affine, product: _Affine) -> Tensor:
        normed = functional.layer_norm(hidden, hidden.shape[-1:], *norm, self._eps)
        return functional.linear(normed.to(product.weight.dtype), *product)


def pack(transformer: Any) -> PackedBlocks | None:
    """None unless every block is of the standard kind."""
    standard = type(transformer) is Transformer and all(map(is_standard, transformer.resblocks))
    return PackedBlocks(transformer) if standard else None


def is_standard(block: Any) -> bool:
    if type(block) is not ResidualAttentionBlock or not isinstance(block.attn, SplitAttention):
        return False
    extras = block.ls_1, block.ls_2, block.attn.ln_q, block.attn.ln_k, block.attn.ln_inner
    return all(isinstance(extra, nn.Identity) for extra in extras) and all(
        type(norm) is LayerNorm and norm.bias is not None for norm in (block.ln_1, block.ln_2)
    )
