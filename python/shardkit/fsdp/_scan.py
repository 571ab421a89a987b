"""Finds what modules hold outside the units inside them."""

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from .. import _torch_private
from ._param import fsdp_param_of
from ._state import UnitState, state_of


@dataclass
class Found:
    name: str
    param: nn.Parameter
    places: list[tuple[nn.Module, str]] = field(default_factory=list)


class ModuleScan:
    """Making one changes nothing.

    A parameter is ignored if it is listed, or lies where an ignored one lay.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        ignored: Collection[nn.Parameter],
        ignored_places: Collection[tuple[nn.Module, str]] = (),
    ) -> None:
        self.unit = id(roots[0])
        self.found: dict[int, Found] = {}
        self.ignored_places: list[tuple[nn.Module, str]] = []
        self.children: dict[int, tuple[str, UnitState]] = {}
        self.modules: list[tuple[str, nn.Module]] = []
        #: Those that use parameters, and whether each has a unit inside it.
        self.callable_alone: list[tuple[nn.Module, bool]] = []
        self._ignored_ids = {id(param) for param in ignored}
        self._ignored_ids |= {id(_torch_private.parameters_of(m).get(n)) for m, n in ignored_places}
        self._visited: dict[int, tuple[bool, bool]] = {}
        for index, root in enumerate(roots):
            self._visit(root, f"{index}." if len(roots) > 1 else "")
        self.callable_alone = [
            entry for entry in self.callable_alone if not any(entry[0] is r for r in roots)
        ]

    @staticmethod
    def of_part(
        roots: Sequence[nn.Module], places: Sequence[tuple[nn.Module, str]]
    ) -> "ModuleScan":
        """Only the parameters in these places."""
        scan = ModuleScan(roots, ())
        kept = {(id(module), name) for module, name in places}
        for found in scan.found.values():
            found.places = [place for place in found.places if (id(place[0]), place[1]) in kept]
        scan.found = {key: found for key, found in scan.found.items() if found.places}
        scan.children, scan.callable_alone = {}, []
        return scan

    def _visit(self, module: nn.Module, prefix: str) -> tuple[bool, bool]:
        """Returns whether the module uses parameters that were found, and whether it has units."""
        if id(module) in self._visited:
            return self._visited[id(module)]
        self._visited[id(module)] = uses_params, has_units = False, False
        self.modules.append((prefix, module))
        for name, param in _torch_private.parameters_of(module).items():
            if param is not None and id(param) in self._ignored_ids:
                self.ignored_places.append((module, name))
            elif param is not None:
                found = self.found.setdefault(
                    id(fsdp_param_of(param) or param), Found(prefix + name, param)
                )
                found.places.append((module, name))
                uses_params = True
        for name, child in module.named_children():
            if (state := state_of(child)) is not None:
                self.children.setdefault(id(state), (prefix + name, state))
                has_units = True
            elif not isinstance(child, FSDPModule):  # torch's own fully_shard has that one.
                inner_params, inner_units = self._visit(child, f"{prefix}{name}.")
                uses_params |= inner_params
                has_units |= inner_units
        if uses_params:
            self.callable_alone.append((module, has_units))
        self._visited[id(module)] = uses_params, has_units
        return uses_params, has_units

    def snapshots(self) -> list[tuple[Any, ...]]:
        """What the modules have registered now, for ``_C.snapshots_fit`` to compare with."""
        snapshots = []
        for _, module in self.modules:
            params = _torch_private.parameters_of(module)
            if not isinstance(params, dict):
                continue  # TorchScript's, which cannot gain or lose members.
            children = _torch_private.children_of(module)
            entries = dict.items(params)  # In the order of the dictionary's own memory.
            snapshots.append((
                weakref.ref(module),
                params,
                tuple((n, p, fsdp_param_of(p) if p is not None else None) for n, p in entries),
                tuple((n, None if c is None else weakref.ref(c)) for n, c in dict.items(children)),
            ))  # fmt: skip
        return snapshots
