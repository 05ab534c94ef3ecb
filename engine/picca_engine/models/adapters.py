"""LoRA adapters through peft, and the ways in which methods need to switch and fold them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from picca_engine.devices.placement import seeded
from picca_engine.errors import InputError
from picca_engine.settings.profile import LoraSettings

BLOCK = re.compile(r"(.*?(?:resblocks|blocks|layers?|layer\d)\.\d+)\.")
ATTENTION = re.compile(r"attn|attention")
Factors = tuple[Tensor, Tensor]
"""An update as (up, down), whose product is (out, in). A convolution's patch counts as its input."""


class Towers(Protocol):
    net: Any
    image_tower: str
    text_tower: str


def adaptable_layers(net: nn.Module, tower: str, settings: LoraSettings) -> list[str]:
    """Names the linear maps and ungrouped convolutions in the tower's last blocks."""
    blocks: dict[str, list[str]] = {}
    for name, module in net.get_submodule(tower).named_modules(prefix=tower):
        is_dense = isinstance(module, nn.Linear) or (isinstance(module, nn.Conv2d) and module.groups == 1)
        if is_dense and (block := BLOCK.match(name)):
            blocks.setdefault(block[1], []).append(name)
    names = [name for block in list(blocks.values())[-settings.blocks :] for name in block]
    if not names:
        raise InputError(
            f"model.name: its {tower} tower has no blocks that LoRA can adapt; freeze it with lora.towers"
        )
    # A convolutional tower has no attention, so all of its layers are taken.
    return [name for name in names if settings.targets == "attention" and ATTENTION.search(name)] or names


def lora_config(layers: Iterable[str], rank: int, scale: float) -> dict[str, Any]:
    """Returns the arguments of peft's `LoraConfig`."""
    # As a list, names would also match as suffixes: in the image tower, for CLIP's text layers.
    return {"r": rank, "lora_alpha": scale * rank, "target_modules": "|".join(map(re.escape, layers))}


class Adapters:
    def __init__(self, backbone: Towers, settings: LoraSettings | None, live: bool = True) -> None:
        """Injects adapters drawn from torch's global generator, or none if there are no settings.

        Unless they are `live`, every tower rests, which spares a served model the import of peft.
        """
        towers = {"image": backbone.image_tower, "text": backbone.text_tower}
        self.tower_of = {
            name: side
            for side, tower in towers.items()
            if settings and settings.towers in (side, "both")
            for name in adaptable_layers(backbone.net, tower, settings)
        }
        """The tower of each layer with an update: the trained `layers`, and those of a resting tower."""
        self.scale = settings.scale if settings else 1.0
        self._rank = settings.rank if settings else 0
        self._expected = list(self.tower_of)
        trained = self.tower_of if live else {}
        if trained:
            from peft import LoraConfig, inject_adapter_in_model

            inject_adapter_in_model(LoraConfig(**lora_config(trained, self._rank, self.scale)), backbone.net)
        self.layers: dict[str, Any] = {name: backbone.net.get_submodule(name) for name in trained}
        self._net = backbone.net
        self._frozen_towers = {side: tower for side, tower in towers.items() if side not in trained.values()}
        self._loaded: tuple[Mapping[str, Tensor], dict[str, Tensor]] | None = None
        """The state that was loaded with every tower at rest, and its merged weights."""
        self._resting: dict[str, Tensor] = {}
        """The adapters of a tower that only earlier runs trained. They are merged into its weights."""
        self._kept: dict[str, Factors] = {}
        self._base_weights: dict[str, Tensor] = {}
        self._names = {layer: name for name, layer in self.layers.items()}
        self._stacks: dict[tuple[nn.Module, ...], Factors] | None = None

    def blocks_beside(self, layer: str) -> int:
        """Counts the adapted blocks of that layer's tower."""
        names = [name for name, tower in self.tower_of.items() if tower == self.tower_of[layer]]
        return len({BLOCK.findall(name)[0] for name in names})

    def parameters(self) -> dict[str, nn.Parameter]:
        """Returns the live factors, under the names that peft gives them in an adapter file."""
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
        """Returns one layer's update, from `parameters()` or a snapshot."""
        up, down = (values[f"{name}.{factor}.weight"].flatten(1) for factor in ("lora_B", "lora_A"))
        return self.scale * up, down

    def stacked_factors(self, names: Sequence[str], values: Mapping[str, Tensor]) -> Factors:
        """Stacks the `factors` of several layers of one shape along a new first dimension."""
        up, down = (
            torch.stack([values[f"{name}.{factor}.weight"] for name in names]).flatten(2)
            for factor in ("lora_B", "lora_A")
        )
        return self.scale * up, down

    def stacked(self, layers: Sequence[nn.Module]) -> Factors:
        """Stacks the live factors of these layers, only once within `sharing_stacks`."""
        shared = self._stacks is not None and torch.is_grad_enabled()
        stacks = self._stacks if shared and self._stacks is not None else {}
        if (key := tuple(layers)) not in stacks:
            stacks[key] = self.stacked_factors([self._names[layer] for layer in layers], self._parameters)
        return stacks[key]

    @contextmanager
    def sharing_stacks(self) -> Iterator[None]:
        """Reuses stacks within a step, so that two uses add their gradients once, and not layer by layer."""
        self._stacks = {}
        try:
            yield
        finally:
            self._stacks = None

    def whole_updates(self) -> dict[str, Factors]:
        """Returns each layer's whole difference from the base model, all at one rank."""
        state = self.state_dict()
        updates = {}
        for name in self.tower_of:
            updates[name] = self.factors(name, state)
            if kept := _kept_in(state, name):
                updates[name] = _joined(kept, updates[name])
        rank = max((len(down) for _, down in updates.values()), default=0)
        return {name: _padded(*factors, rank) for name, factors in updates.items()}

    def merged_state(self) -> dict[str, Tensor]:
        """Copies the merged model's weights to the CPU, under the base model's names."""
        with self.merged():
            return {
                name.replace(".base_layer.", "."): tensor.to("cpu", copy=True).contiguous()
                for name, tensor in self._net.state_dict().items()
                if ".lora_" not in name
            }

    def absorbed(self) -> dict[str, Tensor]:
        """Returns the part of `state_dict` that steps do not change."""
        return _named(self._kept) | self._resting

    def state_dict(self) -> dict[str, Tensor]:
        return self.snapshot() | _named(self._without_spare_rank()) | self._resting

    def _without_spare_rank(self) -> dict[str, Factors]:
        """Trims the absorbed factors to one rank, as a store that is not full ends in columns of zeros."""
        used = [int(column) for up, _ in self._kept.values() for column in up.any(dim=0).nonzero()[-1:]]
        rank = max(used, default=0) + 1
        return {name: (up[:, :rank], down[:rank]) for name, (up, down) in self._kept.items()}

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name in self._expected:
            outputs, *inputs = self._weight(name).shape
            up, down = (state.get(f"{name}.lora_{factor}.weight", torch.zeros(0)) for factor in "BA")
            if up.shape[:2] != (outputs, self._rank) or down.shape != (self._rank, *inputs):
                raise InputError(
                    f"the saved adapter does not fit {name}; keep [lora] as it was when it was saved"
                )
        for name, parameter in self.parameters().items():
            parameter.copy_(state[name])
        for name in self.layers:
            if kept := _kept_in(state, name):
                self._keep(name, kept)
        for side, tower in self._frozen_towers.items():
            resting = {key: tensor for key, tensor in state.items() if key.startswith(f"{tower}.")}
            for name in (key.rpartition(".lora_A.")[0] for key in resting if ".lora_A." in key):
                self.tower_of[name] = side
                weight = self._weight(name)
                self._base_weights.setdefault(name, weight.data)
                weight.data = self._merged_weight(name, resting)
                self._resting |= {
                    key: resting[key].to(weight) for key in resting if key.startswith(f"{name}.")
                }
        if not self.layers:
            self._loaded = state, {name: self._weight(name).data for name in self.tower_of}

    @torch.no_grad()
    def absorb(self, share: float, seed: int) -> None:
        """Adds `share` of each update to its layer's weight, and begins with fresh adapters."""
        with seeded(seed):
            for name in self.layers:
                up, down = self.factors(name, self._parameters)
                new = (share * up, down.clone())
                self._keep(name, _joined(self._kept[name], new) if name in self._kept else new)
                # This is peft's initialisation, drawn on the CPU so that every device gets the same.
                down.copy_(nn.init.kaiming_uniform_(torch.empty(down.shape), a=5**0.5))
                self._parameters[f"{name}.lora_B.weight"].zero_()

    def _keep(self, name: str, factors: Factors) -> None:
        weight = self._weight(name)
        base = self._base_weights.setdefault(name, weight.data)
        self._kept[name] = factors[0].to(weight).contiguous(), factors[1].to(weight).contiguous()
        weight.data = _with_kept(base, *self._kept[name])

    def _weight(self, name: str) -> Tensor:
        layer = self.layers[name].base_layer if name in self.layers else self._net.get_submodule(name)
        return layer.weight

    def _merged_weight(self, name: str, state: Mapping[str, Tensor]) -> Tensor:
        """Returns a layer's weight with the very bits that `merged` gave when `state` was saved."""
        weight = self._base_weights.get(name, self._weight(name).data)
        if kept := _kept_in(state, name):
            weight = _with_kept(weight, *(factor.to(weight) for factor in kept))
        if f"{name}.lora_A.weight" not in state:
            return weight
        return _updated(weight, *(factor.to(weight) for factor in self.factors(name, state)))

    @contextmanager
    def off(self) -> Iterator[None]:
        """Runs the base model, without gradients."""
        with self._bare(self._base_weights):
            yield

    @contextmanager
    def merged(self, saved: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        """Runs the merged model, live or of a `saved` state_dict, at the base model's cost.

        Unlike peft's unmerge, it restores every bit.
        """
        with torch.no_grad():
            if self._loaded and saved is self._loaded[0]:
                merged = self._loaded[1]
            elif saved is not None:
                merged = {name: self._merged_weight(name, saved) for name in self.tower_of}
            else:
                live = {name: self.factors(name, self._parameters) for name in self.layers}
                merged = {name: _updated(self._weight(name), *factors) for name, factors in live.items()}
        with self._bare(merged):
            yield

    @contextmanager
    def absorbed_up_to(self, rank: int) -> Iterator[None]:
        """Runs the model with only the first absorbed adapters, of that rank in all, without gradients."""
        weights = {
            name: _updated(self._base_weights[name], up[:, :rank], down[:rank])
            for name, (up, down) in self._kept.items()
        }
        with self._bare(weights):
            yield

    @contextmanager
    def as_of(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Runs the model as it was at a snapshot, without gradients."""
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


def _updated(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return (up @ down).view_as(weight).add_(weight)


def _with_kept(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Adds absorbed factors to a weight. Spare rank is left out, so that it changes no bit."""
    used = up.any(dim=0)
    return _updated(weight, up[:, used], down[used])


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


def squared_change(now: Factors, earlier: Factors) -> Tensor:
    """Returns ‖up down − up′ down′‖², for factors (..., out, r) and (..., r, in) -> (...)."""
    (up, down), (old_up, old_down) = now, earlier
    # Written in the factors' differences, it is exactly zero where nothing has moved.
    left, right = torch.cat([up - old_up, old_up], dim=-1), torch.cat([down, down - old_down], dim=-2)
    return ((left.mT @ left) * (right @ right.mT)).sum(dim=(-2, -1))


def with_rank(up: Tensor, down: Tensor, rank: int) -> Factors:
    """Returns the factors of the nearest update of that rank. Unused columns are zero."""
    used = up.any(dim=0)
    up, down = up[:, used], down[used]
    if len(down) > rank:
        left, right = torch.linalg.qr(up), torch.linalg.qr(down.T)
        turn_left, sizes, turn_right = torch.linalg.svd(left.R @ right.R.T, full_matrices=False)
        up, down = left.Q @ (turn_left * sizes)[:, :rank], turn_right[:rank] @ right.Q.T
    return _padded(up, down, rank)
