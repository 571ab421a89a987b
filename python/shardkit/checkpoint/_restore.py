"""The engine's loaded tree as Python objects, and the changes that put them in their places."""

import copy
from collections import Counter, deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

from shardkit.checkpoint import _hints, _model, _values
from shardkit.checkpoint._describe import child_path, in_visiting_order
from shardkit.checkpoint._owners import Change, Owner
from shardkit.checkpoint._values import SCALARS, Mark, PerRank


def _refill(mapping: MutableMapping[Any, Any], entries: dict[Any, Any]) -> None:
    for key in [key for key in mapping if key not in entries]:
        del mapping[key]
    for key, value in entries.items():
        mapping[key] = value
    if isinstance(mapping, _hints.OptimizerStateDict):
        mapping.witness = None


class Restoration:
    """Building changes nothing, so it can run before the tensors are read."""

    def __init__(
        self, tensor_at: Callable[[int], Any], owners: Mapping[int, Owner], allow_pickle: bool
    ) -> None:
        self._tensor_at, self._owners, self._allow_pickle = tensor_at, owners, allow_pickle
        self._refilled: set[int] = set()
        self.changes: list[Change] = []
        self._undo_planners: list[Callable[[], Change]] = []

    def plan_undo(self) -> list[Change]:
        """The changes that take back `changes`, which must not have run yet."""
        return [plan() for plan in self._undo_planners]

    def _assign(self, setter: Callable[[Any], object], new: Any, old: Callable[[], Any]) -> None:
        self.changes.append(partial(setter, new))
        self._undo_planners.append(lambda: partial(setter, old()))

    def build(self, node: Any, fresh: Any, path: str, in_place: bool) -> Any:
        """The object for `node`, where the caller had `fresh`.

        The caller's own mappings are refilled. An object's state gets new ones, since those that it
        gave may be its members, and its `load_state_dict` may clear them before it reads.
        """
        if (owner := self._owners.get(id(fresh))) is not None:
            self.changes.append(owner.prepare(self.build(node, owner.state, path, False)))
            self._undo_planners.append(owner.plan_undo)
            return fresh
        kind = type(node)
        if kind in SCALARS:
            return node
        if kind is Mark:
            return self._marked(node, fresh, path, in_place)
        if kind is dict:
            return self._mapping(node, fresh, path, in_place)
        given = fresh if isinstance(fresh, (list, tuple)) else ()
        items = [
            self.build(item, given[i] if i < len(given) else None, child_path(path, i), in_place)
            for i, item in enumerate(node)
        ]
        if kind is tuple and hasattr(fresh, "_fields") and len(items) == len(given):
            return type(fresh)(*items)
        # As in DCP, a list of plain values is itself a value, and is replaced.
        holds_more = isinstance(fresh, list) and any(type(item) not in SCALARS for item in fresh)
        if kind is list and holds_more and self._may_refill(fresh, in_place):
            self._assign(partial(fresh.__setitem__, slice(None)), items, fresh.copy)
            return fresh
        return kind(items)

    def _may_refill(self, container: object, in_place: bool) -> bool:
        """One container under two keys can take only one of the two saved values."""
        first = id(container) not in self._refilled
        self._refilled.add(id(container))
        return in_place and first

    def _mapping(self, node: dict[Any, Any], fresh: Any, path: str, in_place: bool) -> Any:
        given = fresh if isinstance(fresh, Mapping) else {}
        saved = {
            key if type(key) is str else self.build(key, None, path, False): item
            for key, item in node.items()
        }
        entries = dict(saved)
        for key in in_visiting_order(saved):
            is_extra = type(key) is str and key.endswith(_model.EXTRA_STATE)
            below = child_path(path, key)
            entries[key] = self.build(saved[key], given.get(key), below, in_place and not is_extra)
        if isinstance(fresh, MutableMapping) and self._may_refill(fresh, in_place):
            self._assign(partial(_refill, fresh), entries, partial(dict, fresh))
            return fresh
        if type(fresh) is dict or not isinstance(fresh, dict):
            return entries
        # A subclass keeps its type and attributes, such as a defaultdict's factory.
        twin = copy.copy(fresh)
        twin.clear()
        _refill(twin, entries)
        return twin

    def _marked(self, node: Mark, fresh: Any, path: str, in_place: bool) -> Any:
        if node.tag == _values.TENSOR:
            return self._tensor_at(node.inner)
        if node.tag == _values.PER_RANK:
            value = fresh.value if isinstance(fresh, PerRank) else fresh
            for own in node.inner.values():
                value = self.build(own, value, path, in_place)
            if not (in_place and isinstance(fresh, PerRank)):
                return PerRank(value)
            self._assign(partial(setattr, fresh, "value"), value, lambda: fresh.value)
            return fresh
        if node.tag == _values.COUNTER:
            return Counter(self.build(node.inner, None, path, False))
        if node.tag == _values.DEQUE:
            return deque(self.build(node.inner[0], None, path, False), node.inner[1])
        return _values.decode_leaf(node, path, self._allow_pickle)
