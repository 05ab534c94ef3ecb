"""open_clip's transformer block, with attention that peft can adapt, and its one tuned form.

`FusedBlocks` serves GPUs and half precision: q, k and v are one product, frozen weights are cast once,
and an adapter's columns join its layer's product.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from open_clip.transformer import Attention, LayerNorm, QuickGELU, ResidualAttentionBlock
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from picca_engine.devices.placement import without_autocast
from picca_engine.devices.recording import Recorder, Tensors
from picca_engine.models.adapters import Adapters

PARTS = ("q_proj", "k_proj", "v_proj")
SLOPE = 1.702


class SplitAttention(nn.Module):
    """Attention with q, k and v as linear layers."""

    def __init__(self, packed: Attention) -> None:
        super().__init__()
        self.heads = packed.num_heads
        self.q_proj, self.k_proj, self.v_proj = (
            _linear(weight, bias)
            for weight, bias in zip(packed.in_proj_weight.chunk(3), packed.in_proj_bias.chunk(3), strict=True)
        )
        self.ln_q, self.ln_k, self.ln_inner = packed.ln_q, packed.ln_k, packed.ln_inner
        self.out_proj = packed.out_proj

    def forward(
        self, x: Tensor, k_x: Tensor | None = None, v_x: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Tensor:
        q, k, v = (
            projection(x if source is None else source).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projection, source in ((self.q_proj, x), (self.k_proj, k_x), (self.v_proj, v_x))
        )
        if attn_mask is not None and attn_mask.ndim == 3:
            attn_mask = attn_mask.unflatten(0, (-1, self.heads))
        attended = functional.scaled_dot_product_attention(self.ln_q(q), self.ln_k(k), v, attn_mask)
        return self.out_proj(self.ln_inner(attended.transpose(1, 2).flatten(2)))


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.detach()), nn.Parameter(bias.detach())
    return linear


def split_attention(net: nn.Module) -> None:
    """Splits packed attention. Rarer kinds (cosine, scaled heads, no bias) get only an output adapter."""
    for name, module in list(net.named_modules()):
        if (
            isinstance(module, Attention)
            and module.in_proj_weight is not None
            and module.in_proj_bias is not None
            and module.logit_scale is None
            and module.head_scale is None
        ):
            net.set_submodule(name, SplitAttention(module))


def split_modules(net: nn.Module) -> list[str]:
    return [name for name, module in net.named_modules() if isinstance(module, SplitAttention)]


def packed_state(net: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Converts the state of a split model to open_clip's packed one."""
    packed = dict(state)
    for name in split_modules(net):
        for kind in ("weight", "bias"):
            packed[f"{name}.in_proj_{kind}"] = torch.cat(
                [packed.pop(f"{name}.{part}.{kind}") for part in PARTS]
            )
    return packed


class LeanQuickGelu(nn.Module):
    """Computes x σ(1.702 x) by SiLU's kernels, which keep one tensor for the backward pass, not two."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(SLOPE * x, inplace=not torch.is_grad_enabled()).mul_(1 / SLOPE)


def use_lean_gelu(net: nn.Module) -> None:
    for name, module in list(net.named_modules()):
        if type(module) is QuickGELU:
            net.set_submodule(name, LeanQuickGelu())


def is_standard(block: Any) -> bool:
    if type(block) is not ResidualAttentionBlock or not isinstance(block.attn, SplitAttention):
        return False
    extras = block.ls_1, block.ls_2, block.attn.ln_q, block.attn.ln_k, block.attn.ln_inner
    return all(isinstance(extra, nn.Identity) for extra in extras) and all(
        type(norm) is LayerNorm for norm in (block.ln_1, block.ln_2)
    )


Layer = Callable[[Tensor], Tensor]


class _AdaptedProduct(torch.autograd.Function):
    """Computes [x, x downᵀ] [W, up]ᵀ + bias, which is summed in fp32 and rounded once.

    In half precision, adding a small adapter to W, or to W's rounded output, would lose it.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, joined: Tensor, bias: Tensor, up: Tensor, down: Tensor) -> Tensor:
        both = torch.cat([x, functional.linear(x, down)], dim=-1)
        context.save_for_backward(both, joined, down)
        return functional.linear(both, joined, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        both, joined, down = context.saved_tensors
        rank, width = down.shape
        rows = gradient.flatten(end_dim=-2)
        x, thin = both.flatten(end_dim=-2).split([width, rank], dim=1)
        if context.needs_input_grad[0]:
            direct, through = (rows @ joined).split([width, rank], dim=1)
            back = direct.addmm(through, down).unflatten(0, gradient.shape[:-1])
        else:
            through = rows @ joined[:, width:]
            back = None
        return back, None, None, rows.T @ thin, through.T @ x


def _stamp(parameters: Sequence[Tensor]) -> object:
    """Returns a value that changes when a parameter is written to or swapped."""
    # torch's count of writes is private. Should it go, no two stamps are equal, which is slow but right.
    unknown = object()
    return [(parameter.data_ptr(), getattr(parameter, "_version", unknown)) for parameter in parameters]


class _Cast:
    """Parameters joined, scaled and cast. They are made again only when one of them has changed."""

    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype, factor: float = 1.0) -> None:
        self._parameters = list(parameters)
        self._dtype = dtype
        self._factor = factor
        self._stamp: object = None

    def __call__(self) -> Tensor:
        if (stamp := _stamp(self._parameters)) != self._stamp:
            self._made = (self._factor * torch.cat(self._parameters)).to(self._dtype)
            # Holding the storages keeps their addresses from reuse.
            self._sources = [parameter.detach() for parameter in self._parameters]
            self._stamp = stamp
        return self._made


class _Products:
    """One kind of product in every block. A block's `layers` read the same input."""

    def __init__(
        self, blocks: Sequence[Sequence[Any]], dtype: torch.dtype, factor: float = 1, bias_factor: float = 1
    ) -> None:
        # Adapters sit in a tower's last blocks.
        frozen = [layers for layers in blocks if not hasattr(layers[0], "lora_A")]
        self.adapted = [layer for layers in blocks[len(frozen) :] for layer in layers]
        self._adapted_blocks = len(blocks) - len(frozen)
        self._dtype = dtype
        self._factor = factor
        self._frozen = [_Cast([layer.weight for layer in layers], dtype, factor) for layers in frozen]
        self._biases = _Cast([layer.bias for layers in blocks for layer in layers], dtype, bias_factor)
        identity = torch.eye(len(blocks[0]), device=blocks[0][0].weight.device)
        self._diagonal = factor * identity[:, None, :, None]

    def __call__(self, up: Tensor | None, down: Tensor | None) -> list[Layer]:
        """Returns each block's layer, given the `adapted` layers' stacked factors if those are on."""
        count = self._adapted_blocks
        weights = [cast() for cast in self._frozen]
        biases = self._biases().chunk(len(weights) + count)
        adapted: list[Layer] = []
        if count:
            base = torch.cat([layer.weight for layer in self.adapted]).unflatten(0, (count, -1))
            base = (base if self._factor == 1 else self._factor * base).to(self._dtype)
            if up is None or down is None:
                weights += base.unbind()
            else:
                # The factors of q, k and v make one adapter, whose `up` is block-diagonal.
                up = (up.unflatten(0, (count, -1))[..., None, :] * self._diagonal).flatten(3).flatten(1, 2)
                up, down = up.to(self._dtype), down.reshape(count, -1, down.shape[-1]).to(self._dtype)
                joined = torch.cat([base, up.detach()], dim=-1)
                each = zip(joined.unbind(), biases[-count:], up.unbind(), down.unbind(), strict=True)
                adapted = [partial(_adapted, tensors) for tensors in each]
        unadapted = zip(weights, biases, strict=False)
        return [
            *(partial(functional.linear, weight=weight, bias=bias) for weight, bias in unadapted),
            *adapted,
        ]


def _adapted(tensors: Sequence[Tensor], x: Tensor) -> Tensor:
    return _AdaptedProduct.apply(x, *tensors)


class FusedBlocks:
    """Standard blocks in their fused form, which follows every change to their parameters."""

    def __init__(self, blocks: Sequence[Any], adapters: Adapters, dtype: torch.dtype) -> None:
        self._blocks = blocks
        self._adapters = adapters
        self._dtype = dtype
        # x σ(ax) is SiLU(ax) / a, and the weights on either side can carry a.
        quick = isinstance(blocks[0].mlp.gelu, LeanQuickGelu)
        self._activation: Layer = functional.silu if quick else blocks[0].mlp.gelu
        slope = SLOPE if quick else 1.0
        self._products = {
            "qkv": _Products([[getattr(block.attn, part) for part in PARTS] for block in blocks], dtype),
            "out": _Products([(block.attn.out_proj,) for block in blocks], dtype),
            "widen": _Products([(block.mlp.c_fc,) for block in blocks], dtype, slope, slope),
            "narrow": _Products([(block.mlp.c_proj,) for block in blocks], dtype, 1 / slope),
        }
        self.frozen = [
            weight for block in blocks for weight in block.parameters() if not weight.requires_grad
        ]

    def __call__(
        self,
        hidden: Tensor,
        *,
        mask: Tensor | None = None,
        causal: bool = False,
        first_only: bool = False,
        recompute: bool = False,
        recorder: Recorder | None = None,
    ) -> Tensor:
        """Runs the blocks on (n, L, width). With `first_only`, the last computes the first token alone."""
        block = partial(self._block, causal=causal)
        if recompute:
            block = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
        compute = partial(self._compute, block=block, first_only=first_only)
        with without_autocast(hidden.device):
            inputs = {"hidden": hidden.float()}
            for name, products in self._products.items():
                if products.adapted and not products.adapted[0].merged:
                    inputs[f"{name} up"], inputs[f"{name} down"] = self._adapters.stacked(products.adapted)
            is_adapted = len(inputs) > 1
            if mask is not None:
                inputs["mask"] = mask.to(self._dtype)
            # Packed texts come in a few shapes, and each keeps its own recording.
            name = "blocks" if mask is None else f"blocks of texts {tuple(hidden.shape)}"
            if recorder and is_adapted and not recompute and recorder.replays(name):
                return recorder.run(name, compute, inputs, _stamp(self.frozen))[0]
            return compute(inputs)[0]

    def _compute(
        self, inputs: Tensors, block: Callable[..., Tensor], first_only: bool
    ) -> tuple[Tensor, None]:
        hidden = inputs["hidden"]
        layers = [
            make(inputs.get(f"{name} up"), inputs.get(f"{name} down"))
            for name, make in self._products.items()
        ]
        for modules, *products in zip(self._blocks, *layers, strict=True):
            hidden = block(
                hidden, modules, products, first_only and modules is self._blocks[-1], inputs.get("mask")
            )
        return hidden, None

    def _block(
        self,
        hidden: Tensor,
        modules: Any,
        layers: Sequence[Layer],
        first_only: bool,
        mask: Tensor | None,
        causal: bool,
    ) -> Tensor:
        """Runs one block. The residual stream stays in fp32, as rounding it would drown a small adapter."""
        qkv, out, widen, narrow = layers
        joined = qkv(modules.ln_1(hidden).to(self._dtype)).unflatten(-1, (3, modules.attn.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in joined.unbind(2))
        if first_only:
            q, hidden = q[:, :, :1], hidden[:, :1]
        attended = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        hidden = hidden + out(attended.transpose(1, 2).flatten(2))
        return hidden + narrow(self._activation(widen(modules.ln_2(hidden).to(self._dtype))))
