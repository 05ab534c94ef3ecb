"""LoRA adapters through peft, and the ways in which methods need to switch and fold them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Protocol

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.devices.placement import seeded
from picca_engine.errors import InputError
from picca_engine.settings.profile import LoraSettings

BLOCK = re.compile(r"(.*?(?:resblocks|blocks|layers?|layer\d)\.\d+)\.")
ATTENTION = re.compile(r"attn|attention")
Factors = tuple[Tensor, Tensor]
"""(up, down), with ΔW = up @ down as an (out, in) matrix; a convolution's patch counts as its input."""


class Towers(Protocol):
    net: Any
    image_tower: str
    text_tower: str


def adaptable_layers(net: nn.Module, tower: str, settings: LoraSettings) -> list[str]:
    """Linear maps and ungrouped convolutions in the tower's last blocks."""
    blocks: dict[str, list[str]] = {}
    for name, module in net.get_submodule(tower).named_modules(prefix=tower):
        plain = isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
        if plain and (block := BLOCK.match(name)):
            blocks.setdefault(block[1], []).append(name)
    names = [name for block in list(blocks.values())[-settings.blocks :] for name in block]
    if not names:
        raise InputError(
            f"model.name: its {tower} tower has no blocks that LoRA can adapt; freeze it with lora.towers"
        )
    # A convolutional tower has no attention, so all of its layers are taken.
    return [name for name in names if settings.targets == "attention" and ATTENTION.search(name)] or names


def lora_config(layers: Iterable[str], rank: int, scale: float, **more: Any) -> LoraConfig:
    # As a list, names would also match as suffixes: in the image tower, for CLIP's text layers.
    pattern = "|".join(map(re.escape, layers))
    return LoraConfig(r=rank, lora_alpha=scale * rank, target_modules=pattern, **more)


class Adapters:
    def __init__(self, backbone: Towers, settings: LoraSettings | None) -> None:
        """The factors' first values come from torch's global generator. No settings, no adapters."""
        towers = {"image": backbone.image_tower, "text": backbone.text_tower}
        self.tower_of = {
            name: side
            for side, tower in towers.items()
            if settings and settings.towers in (side, "both")
            for name in adaptable_layers(backbone.net, tower, settings)
        }
        """For each layer with an update: the trained `layers`, and those of a resting tower."""
        self.scale = settings.scale if settings else 1.0
        if settings:
            inject_adapter_in_model(lora_config(self.tower_of, settings.rank, self.scale), backbone.net)
        self.layers: dict[str, Any] = {name: backbone.net.get_submodule(name) for name in self.tower_of}
        self._net = backbone.net
        self._untrained = {
            side: tower for side, tower in towers.items() if side not in self.tower_of.values()
        }
        self._resting: dict[str, Tensor] = {}
        """The adapters of a tower that only earlier runs trained. They are merged into its weights."""
        self._kept: dict[str, Factors] = {}
        self._pristine: dict[str, Tensor] = {}
        self._names = {layer: name for name, layer in self.layers.items()}
        self._stacks: dict[tuple[nn.Module, ...], Factors] | None = None

    def blocks_beside(self, layer: str) -> int:
        """How many blocks of that layer's tower are adapted."""
        names = [name for name, tower in self.tower_of.items() if tower == self.tower_of[layer]]
        return len({BLOCK.findall(name)[0] for name in names})

    def parameters(self) -> dict[str, nn.Parameter]:
        """Named as peft names them in an adapter file."""
        return dict(self._parameters)

    @cached_property
    def _parameters(self) -> dict[str, nn.Parameter]:
        return {
            f"{name}.{factor}.weight": getattr(layer, factor)["default"].weight
            for name, layer in self.layers.items()
            for factor in ("lora_A", "lora_B")
        }

    def snapshot(self) -> dict[str, Tensor]:
        return {name: parameter.detach().clone() for name, parameter in self.parameters().items()}

    def factors(self, name: str, values: Mapping[str, Tensor]) -> Factors:
        """One layer's update, from `parameters()` or a snapshot."""
        up, down = (values[f"{name}.{factor}.weight"].flatten(1) for factor in ("lora_B", "lora_A"))
        return self.scale * up, down

    def stacked_factors(self, names: Sequence[str], values: Mapping[str, Tensor]) -> Factors:
        """`factors` of several layers of one shape, along a new first dimension."""
        up, down = (
            torch.stack([values[f"{name}.{factor}.weight"] for name in names]).flatten(2)
            for factor in ("lora_B", "lora_A")
        )
        return self.scale * up, down

    def stacked(self, layers: Sequence[nn.Module]) -> Factors:
        """`stacked_factors` of the parameters."""
        shared = self._stacks is not None and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        stacks = self._stacks if shared and self._stacks is not None else {}
        if (key := tuple(layers)) not in stacks:
            stacks[key] = self.stacked_factors([self._names[layer] for layer in layers], self._parameters)
        return stacks[key]

    @contextmanager
    def sharing_stacks(self) -> Iterator[None]:
        """Around a step: two uses of a stack then add their gradients once, and not layer by layer."""
        self._stacks = {}
        try:
            yield
        finally:
            self._stacks = None

    def whole_updates(self) -> dict[str, Factors]:
        """All by which each layer differs from the untouched model's, at one rank."""
        state, updates = self.state_dict(), {}
        for name in self.tower_of:
            own, kept = self.factors(name, state), _kept_in(state, name)
            updates[name] = _joined(kept, own) if kept else own
        rank = max((len(down) for _, down in updates.values()), default=0)
        return {name: _padded(*factors, rank) for name, factors in updates.items()}

    def merged_state(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of the trained weights under the names that they had before the adapters."""
        with self.merged():
            return {
                name.replace(".base_layer.", "."): tensor.to("cpu", copy=True).contiguous()
                for name, tensor in self._net.state_dict().items()
                if ".lora_" not in name
            }

    def absorbed(self) -> dict[str, Tensor]:
        """What steps do not change."""
        return _named(self._kept) | self._resting

    def state_dict(self) -> dict[str, Tensor]:
        return self.snapshot() | _named(self._without_spare_rank()) | self._resting

    def _without_spare_rank(self) -> dict[str, Factors]:
        """A store of fixed rank ends in columns of zeros until it is full. All layers keep one rank."""
        used = [int(column) for up, _ in self._kept.values() for column in up.any(dim=0).nonzero()[-1:]]
        rank = max(used, default=0) + 1
        return {name: (up[:, :rank], down[:rank]) for name, (up, down) in self._kept.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters().items():
            if name not in state or state[name].shape != parameter.shape:
                raise InputError(
                    f"the saved adapter does not fit {name}; keep [lora] as it was when it was saved"
                )
            parameter.copy_(state[name])
        for name in self.layers:
            if kept := _kept_in(state, name):
                self._keep(name, kept)
        for side, tower in self._untrained.items():
            own = {key: one for key, one in state.items() if key.startswith(f"{tower}.")}
            for name in (key.removesuffix(".lora_A.weight") for key in own if key.endswith(".lora_A.weight")):
                self.tower_of[name], weight = side, self._weight(name)
                self._pristine.setdefault(name, weight.data)
                weight.data = self._merged_weight(name, own)
                self._resting |= {
                    key: one.to(weight) for key, one in own.items() if key.startswith(f"{name}.")
                }

    @torch.no_grad()
    def absorb(self, share: float, seed: int) -> None:
        """Add `share` of each update to its layer's weight, and begin with fresh adapters."""
        parameters = self.parameters()
        with seeded(seed):
            for name in self.layers:
                up, down = self.factors(name, parameters)
                new = (share * up, down.clone())
                self._keep(name, _joined(self._kept[name], new) if name in self._kept else new)
                # peft's own start, drawn on the CPU so that every device gets the same.
                fresh = nn.init.kaiming_uniform_(torch.empty(down.shape), a=5**0.5)
                down.copy_(fresh)
                parameters[f"{name}.lora_B.weight"].zero_()

    def _keep(self, name: str, factors: Factors) -> None:
        weight = self._weight(name)
        pristine = self._pristine.setdefault(name, weight.data)
        self._kept[name] = factors[0].to(weight).contiguous(), factors[1].to(weight).contiguous()
        weight.data = _with_kept(pristine, *self._kept[name])

    def _weight(self, name: str) -> Tensor:
        layer = self.layers[name].base_layer if name in self.layers else self._net.get_submodule(name)
        return layer.weight

    def _merged_weight(self, name: str, state: Mapping[str, Tensor]) -> Tensor:
        """The very bits that `merged` gave when `state` was saved."""
        weight = self._pristine.get(name, self._weight(name).data)
        if kept := _kept_in(state, name):
            weight = _with_kept(weight, *(factor.to(weight) for factor in kept))
        if f"{name}.lora_A.weight" not in state:
            return weight
        up, down = (factor.to(weight) for factor in self.factors(name, state))
        return torch.mm(up, down).view_as(weight).add_(weight)

    @contextmanager
    def off(self) -> Iterator[None]:
        """The untouched model, without gradients."""
        with self._bare(self._pristine):
            yield

    @contextmanager
    def merged(self, saved: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        """The trained model, or that of a `saved` state_dict, at the untouched one's cost.

        Unlike peft's unmerge, it restores every bit.
        """
        with torch.no_grad():
            if saved is not None:
                merged = {name: self._merged_weight(name, saved) for name in self.tower_of}
            else:
                parameters, weights = self.parameters(), {name: self._weight(name) for name in self.layers}
                merged = {
                    name: torch.mm(*self.factors(name, parameters)).view_as(weight).add_(weight)
                    for name, weight in weights.items()
                }
        with self._bare(merged):
            yield

    @contextmanager
    def absorbed_up_to(self, rank: int) -> Iterator[None]:
        """The model with only the first adapters that were absorbed, of that rank in all. No gradients."""
        weights = {
            name: (up[:, :rank] @ down[:rank]).view_as(self._pristine[name]).add_(self._pristine[name])
            for name, (up, down) in self._kept.items()
        }
        with self._bare(weights):
            yield

    @contextmanager
    def as_of(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """An earlier model, as a teacher, without gradients."""
        with torch.no_grad(), ExitStack() as stack:
            for name, parameter in self.parameters().items():
                stack.enter_context(_holding(parameter, snapshot[name]))
            yield

    @contextmanager
    def _bare(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        with torch.no_grad(), ExitStack() as stack:
            for name, weight in weights.items():
                stack.enter_context(_holding(self._weight(name), weight))
            # peft skips an adapter that it takes for merged. Its `enable_adapters` would also rewrite
            # requires_grad, which costs milliseconds a step.
            for layer in self.layers.values():
                layer.merged_adapters.append("default")
                stack.callback(layer.merged_adapters.pop)
            yield


def _named(kept: Mapping[str, Factors]) -> dict[str, Tensor]:
    return {
        f"{name}.{part}": factor
        for name, factors in kept.items()
        for part, factor in zip(("kept_up", "kept_down"), factors, strict=True)
    }


def _kept_in(state: Mapping[str, Tensor], name: str) -> Factors | None:
    return (state[f"{name}.kept_up"], state[f"{name}.kept_down"]) if f"{name}.kept_up" in state else None


def _with_kept(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Spare rank is left out, so that the bits are the same with it and without."""
    used = up.any(dim=0)
    return weight + (up[:, used] @ down[used]).view_as(weight)


def _padded(up: Tensor, down: Tensor, rank: int) -> Factors:
    spare = rank - len(down)
    return functional.pad(up, (0, spare)), functional.pad(down, (0, 0, 0, spare))


def _joined(first: Factors, second: Factors) -> Factors:
    return torch.cat([first[0], second[0]], dim=1), torch.cat([first[1], second[1]])


@contextmanager
def _holding(parameter: Tensor, value: Tensor) -> Iterator[None]:
    # Swapping the storage leaves a graph that was built on the parameter valid; a copy would not.
    original, parameter.data = parameter.data, value
    try:
        yield
    finally:
        parameter.data = original


def squared_change(now: tuple[Tensor, Tensor], before: tuple[Tensor, Tensor]) -> Tensor:
    """‖up down − up′ down′‖², for factors (..., out, r) and (..., r, in) -> (...)."""
    (up, down), (old_up, old_down) = now, before
    # Written in the factors' differences, it is exactly zero where nothing has moved.
    left, right = torch.cat([up - old_up, old_up], dim=-1), torch.cat([down, down - old_down], dim=-2)
    return ((left.mT @ left) * (right @ right.mT)).sum(dim=(-2, -1))


def with_rank(up: Tensor, down: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Factors (out, rank) and (rank, in) of the nearest update of that rank. Unused columns are zero."""
    used = up.any(dim=0)
    up, down = up[:, used], down[used]
    if len(down) > rank:
        left, right = torch.linalg.qr(up), torch.linalg.qr(down.T)
        turn_left, sizes, turn_right = torch.linalg.svd(left.R @ right.R.T, full_matrices=False)
        up, down = left.Q @ (turn_left * sizes)[:, :rank], turn_right[:rank] @ right.Q.T
    return _padded(up, down, rank)
