"""Python objects as a tree for the engine: the state to save, or the request that a load fills."""

import pickle
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from shardkit import _C
from shardkit import _torch_private as private
from shardkit.checkpoint import _hints, _model, _optimizer, _owners, _shards, _values
from shardkit.checkpoint._values import SCALARS, Mark, PerRank

# The marks of src/shardkit/state/request.h.
AS_SAVED = "shardkit.as_saved"
EXACT = "shardkit.exact"
OPTIMIZER = "shardkit.optimizer"
OF_PARAMETER = "shardkit.of_parameter"
BY_PREFIX = "shardkit.by_prefix"
NOTHING = "shardkit.nothing"

_BY_POSITION = (
    "{} of an optimizer's parameters, the first of {}, belong to no module in the state, so its "
    "state is keyed by position and depends on their order; put them in a module to key it by name"
)


def child_path(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def in_visiting_order(keys: Iterable[Any]) -> list[Any]:
    """Getters and setters may communicate, so all ranks must call them in one order."""
    return sorted(keys, key=str)


def _modules_in(value: object, path: str, depth: int = 0) -> dict[str, nn.Module]:
    if isinstance(value, nn.Module):
        return {path: value}
    found = {}
    if isinstance(value, (dict, list, tuple)) and depth < 8:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            found.update(_modules_in(item, child_path(path, key), depth + 1))
    return found


class Description:
    def __init__(self, state: object, rank: int, *, loading: bool, allow_pickle: bool) -> None:
        self.rank, self.loading, self.allow_pickle = rank, loading, allow_pickle
        self.tensors: list[torch.Tensor] = []
        self.warnings: list[str] = []
        self.owners: dict[int, _owners.Owner] = {}
        # Whether a load cannot tell how some optimizer's state should be sharded.
        self.lacks_placements = False
        self._merged: list[_hints.OptimizerStateDict] = []
        self._leaves: list[tuple[torch.Tensor, _C.Layout | None, bool]] = []
        self._layouts = _shards.Layouts()
        self._scopes = [state]  # Where an optimizer's model may be.
        self._refused: list[str] = []
        self._open: set[int] = set()
        tree = self._node(state, "")
        if self._refused:
            raise _C.Error("\n  ".join(self._refused))
        self.native = _C.StateDict(tree, self._leaves)

    def _tensor(self, tensor: torch.Tensor, path: str) -> Mark | None:
        local, layout = tensor, None
        if isinstance(tensor, DTensor):
            if not self.loading and any(p.is_partial() for p in tensor.placements):
                whole = [Replicate() if p.is_partial() else p for p in tensor.placements]
                tensor = tensor.redistribute(placements=whole)
            try:
                layout = self._layouts.of(tensor)
            except _C.Error as error:
                self._refused.append(f'"{path}": {error}')
                return None
            local = private.local_of(tensor)
        if not private.is_ordinary_tensor(local):
            local = private.awaited(local)
            if not private.is_ordinary_tensor(local):
                self._refused.append(
                    f'"{path}" is a {type(local).__name__}; a checkpoint holds ordinary tensors '
                    "and DTensors, so save the tensors that it is made of"
                )
                return None
        self.tensors.append(tensor)
        # To a load, a buffer is any tensor that must be there and have its shape.
        buffer = tensor in _hints.buffers or (self.loading and tensor in _hints.parameters)
        self._leaves.append((local, layout, buffer))
        return Mark(_values.TENSOR, len(self._leaves) - 1)

    def _node(self, value: Any, path: str) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if id(value) in self._open or len(self._open) > 100:
            raise _C.Error(f'"{path}" contains itself, or is nested deeper than the limit of 100')
        self._open.add(id(value))
        node = self._container(value, path)
        self._open.remove(id(value))
        return node

    def _container(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset):
            return kind(self._items(value, path))
        if kind is not dict and _owners.is_stateful(value):
            return self._owner(value, path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if kind is PerRank:
            node = self._node(value.value, path)
            if (
                self.loading
                and isinstance(value.value, torch.Tensor)
                and not self._inside_an_owner()
            ):
                node = Mark(EXACT, node)  # The caller may keep only the tensor, so it is filled.
            return Mark(_values.PER_RANK, {self.rank: node})
        if kind is deque:
            return Mark(_values.DEQUE, (self._items(value, path), value.maxlen))
        if (leaf := _values.encode_leaf(value)) is not None:
            return leaf
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return tuple(self._items(value, path))
        if self.loading:
            return None
        if self.allow_pickle:
            return Mark(_values.PICKLE, pickle.dumps(value))
        self._refused.append(
            f'"{path}" is a {kind.__module__}.{kind.__qualname__}, which is not plain data; give '
            "it state_dict and load_state_dict, or pass allow_pickle=True to both save and load"
        )
        return None

    def _items(self, items: Any, path: str) -> list[Any]:
        return [
            item if type(item) in SCALARS else self._node(item, child_path(path, position))
            for position, item in enumerate(items)
        ]

    def _entries(self, mapping: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        nodes = dict(mapping.items())
        for key in in_visiting_order(k for k, value in nodes.items() if type(value) not in SCALARS):
            nodes[key] = self._node(nodes[key], child_path(path, key))
        entries = {}
        for key, node in nodes.items():
            if type(key) is not str:
                entries[self._node(key, path)] = node
            elif self.loading and key.endswith(_model.EXTRA_STATE):
                entries[key] = Mark(AS_SAVED, node)
            else:
                entries[key] = node
        return entries

    def _mapping(self, mapping: Mapping[Any, Any], path: str) -> Any:
        if self.loading and isinstance(mapping, _hints.OnRankZero):
            return Mark(NOTHING, None)
        first_leaf = len(self._leaves)
        entries = self._entries(mapping, path)
        if self.loading and isinstance(mapping, _hints.OptimizerStateDict):
            return self._optimizer_request(entries, mapping.parameters, mapping.flat, path)
        if private.versions_of(mapping) is not None:
            if self.loading:
                return Mark(EXACT, entries) if entries else entries
            self._mark_buffers(mapping, entries)
        if isinstance(mapping, Counter):
            node = Mark(_values.COUNTER, entries)
            return Mark(AS_SAVED, node) if self.loading else node
        if not self.loading:
            return entries
        # An optimizer's state with no hints: it was copied, or is PyTorch's.
        if (members := _optimizer.members_of(mapping)) is not None:
            by_position = any(type(key) is int for group in members for key in group)
            self.lacks_placements |= by_position
            if not self._inside_an_owner():
                asked = self._leaves[first_leaf:]
                self._leaves[first_leaf:] = [(local, layout, True) for local, layout, _ in asked]
            return Mark(AS_SAVED, entries)
        if not any(type(key) is str and key.startswith("param_groups.") for key in entries):
            return entries
        if patterns := self._patterns_merged_into(mapping):
            return self._optimizer_request(entries, patterns, True, path)
        return Mark(AS_SAVED, entries)

    def _inside_an_owner(self) -> bool:
        return len(self._scopes) > 1

    def _patterns_merged_into(self, mapping: Mapping[Any, Any]) -> _hints.Patterns | None:
        """None unless they account for every parameter in `mapping`, each in one way."""
        patterns: _hints.Patterns = {}
        unexplained = {k for k in mapping if type(k) is str and k.startswith("param_groups.")}
        for state in self._merged:
            if not state.keys() <= mapping.keys():
                continue
            unexplained -= state.keys()
            for name, pattern in state.parameters.items():
                if patterns.setdefault(name, pattern)[0] is not pattern[0]:
                    return None
        return None if unexplained else patterns

    def _mark_buffers(self, state: Mapping[str, Any], entries: dict[Any, Any]) -> None:
        """`Module.state_dict` does not say which entries are buffers. So any that may be one is
        saved for each rank if it differs; only those known to be parameters are refused."""
        for key, node in entries.items():
            if not (isinstance(node, Mark) and node.tag == _values.TENSOR):
                continue
            local, layout, _ = self._leaves[node.inner]
            is_parameter = isinstance(state[key], nn.Parameter) or state[key] in _hints.parameters
            if layout is None and not is_parameter and not key.endswith(_model.EXTRA_STATE):
                self._leaves[node.inner] = (local, None, True)

    def _optimizer_request(
        self, entries: dict[Any, Any], patterns: _hints.Patterns, flat: bool, path: str
    ) -> Mark:
        present = {} if flat else entries.get("state", {})
        marks = {}
        for name, (parameter, elementwise) in patterns.items():
            # A meta parameter cannot be given memory while the engine refers to it.
            pattern = self._tensor(parameter.detach() if parameter.is_meta else parameter, path)
            marks[name] = Mark(OF_PARAMETER, (pattern, elementwise, present.get(name, {})))
        if not flat:
            return Mark(OPTIMIZER, {**entries, "state": marks})
        prefixes: dict[str, Mark | None] = {f"state.{name}": mark for name, mark in marks.items()}
        prefixes.update({f"param_groups.{name}": None for name in marks})
        return Mark(BY_PREFIX, (prefixes, entries))

    def _owner(self, value: Any, path: str) -> Any:
        if id(value) not in self.owners:
            self.owners[id(value)] = self._state_of(value, path)
        owner, outer = self.owners[id(value)], self._merged
        self._scopes.append(owner.state)
        self._merged = owner.merged
        node = self._node(owner.state, path)
        self._merged = outer
        self._scopes.pop()
        return Mark(AS_SAVED, node) if self.loading and not isinstance(value, nn.Module) else node

    def _state_of(self, value: Any, path: str) -> _owners.Owner:
        if isinstance(value, nn.Module):
            return _owners.of_module(value)
        if isinstance(value, torch.Generator):
            return _owners.of_generator(value, path)
        with _hints.recording() as merged:
            own = value.state_dict()
        if not (isinstance(value, Optimizer) and _optimizer.has_stock_layout(value, own)):
            return _owners.of_stateful(value, own, merged)
        models = {k: m for scope in self._scopes for k, m in _modules_in(scope, "").items()}
        names = _optimizer.Names(models, [value])
        if unnamed := names.unnamed([value]):
            if not self.loading and self.rank == 0:
                self.warnings.append(_BY_POSITION.format(len(unnamed), list(unnamed[0].shape)))
            names = _optimizer.Names({}, [value])
        return _owners.of_optimizer(value, own, names)
