"""Whether anything watches a module. A tower takes its shortcuts only where no hook would miss a call."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import nn


class PassiveHook(partial[None]):
    """A hook that changes nothing, and needs only the inputs that reach the embedding."""


class Hooks:
    """The forward hooks of some modules, now and later. A hook expects to be called, and with every token."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._tables: list[Any] = []
        for module in modules:
            # torch lists no hooks, but a handle knows the table that it is in.
            for handle in (module.register_forward_pre_hook(print), module.register_forward_hook(print)):
                self._tables.append(handle.hooks_dict_ref())
                handle.remove()

    def exist(self, but: type | tuple[()] = ()) -> bool:
        return any(not isinstance(hook, but) for table in self._tables if table for hook in table.values())
