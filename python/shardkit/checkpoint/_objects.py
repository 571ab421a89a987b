"""Python's objects as a state that the engine saves and loads. The engine sets the order."""

import contextlib
import copy
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit import _torch_private as private
from shardkit.checkpoint import _model, _quantised, _shards, _values
from shardkit.checkpoint._describe import Change, Description, Restorable, in_visiting_order
from shardkit.checkpoint._optimizer_load import unowned
from shardkit.checkpoint._ranks import collector_paused, lock_of, reason_of
from shardkit.checkpoint._values import SCALARS, Path, PerRank, copy_tree

_LOADED_IN_FULL = (
    "optimizer.state_dict() does not show how state that it lacks is sharded, so that is loaded "
    "whole; for a sharded model, pass the optimizer itself or use get_optimizer_state_dict"
)


@contextlib.contextmanager
def engine_state(state: Any, mesh: _C.Mesh, allow_pickle: bool) -> Iterator[_C.State]:
    """For one call of the engine. It holds the mesh's lock meanwhile."""
    objects = Objects(state, allow_pickle)
    try:
        with lock_of(mesh):
            yield _C.State(objects)
    except _C.Error as error:
        if objects.raised is None or isinstance(objects.raised, Exception):
            raise error from objects.raised
        raise objects.raised from None  # Such as KeyboardInterrupt, which stays what it is.
    finally:
        objects.raised = None  # Its traceback refers to `objects`.


class Objects:
    """What the engine calls: `describe` for a save, and for a load the methods in their order."""

    def __init__(self, state: Any, allow_pickle: bool) -> None:
        self._state, self._allow_pickle = state, allow_pickle
        self.raised: BaseException | None = None

    def explain(self, error: BaseException) -> bytes:
        """What to tell the other ranks when one of the methods below has raised."""
        self.raised = self.raised or error
        return reason_of(error)

    @collector_paused()
    def describe(self, out: _C.StateDict, rank: int, loading: bool) -> bool:
        """Returns whether a load will run the user's code."""
        self._described = Description(self._state, out, rank, loading, self._allow_pickle)
        for line in () if loading else self._described.warnings:
            warnings.warn(f"save: {line}", stacklevel=4)
        return any(stateful.runs_user_code for stateful in self._described.statefuls.values())

    @collector_paused()
    def plan(self, loaded: _C.StateDict) -> list[str]:
        """Changes nothing, since the tensors are not read yet. Returns warnings."""
        asked, tensors = self._described, list(self._described.tensors)
        for local, like in loaded.tensors_from(len(tensors)):
            pattern = None if like is None else tensors[like]
            tensor = private.dtensor_like(pattern, local) if isinstance(pattern, DTensor) else local
            tensors.append(unowned(tensor))
            if asked.partial and isinstance(tensor, DTensor):
                asked.partial.append(tensor)
        self._restoration = Restoration(asked.statefuls, self._allow_pickle)
        if self._restoration.build(loaded.tree(tensors), self._state, (), True) is not self._state:
            raise _C.Error("the state must be a dict or a Stateful, and so must the checkpoint's")
        if not asked.lacks_placements:
            return []
        sharded = {tensor.shape for tensor in asked.tensors if isinstance(tensor, DTensor)}
        full = {t.shape for t in tensors[len(asked.tensors) :] if not isinstance(t, DTensor)}
        return [_LOADED_IN_FULL] if sharded & full else []

    @collector_paused()
    def plan_undo(self) -> None:
        self._undo = [plan() for plan in self._restoration.undo_planners]

    @collector_paused()
    def apply(self, undoes: bool) -> None:
        for tensor in () if undoes else self._described.partial:
            _shards.keep_one_term(tensor)
        _C.apply_all(self._undo if undoes else self._restoration.changes)


def _refill(mapping: MutableMapping[Any, Any], entries: dict[Any, Any]) -> None:
    if isinstance(mapping, dict):
        mapping.clear()  # The keys are replaced too: see `_dcp.WatchedOption`.
    for key in [key for key in mapping if key not in entries]:
        del mapping[key]
    for key, value in entries.items():
        mapping[key] = value


def _plan_undo(stateful: Restorable) -> Change:
    present = copy_tree(stateful.state)  # That may be the object's own members, which will change.
    return lambda: stateful.prepare(present)()  # noqa: PLW0108 (it must prepare late)


class Restoration:
    """The engine's loaded tree as Python objects, and the changes that put them in their places.
    Building changes nothing, so it can run before the tensors are read."""

    def __init__(
        self,
        statefuls: Mapping[int, Restorable],
        allow_pickle: bool,
        tensor_for: Callable[[Any], Any] = lambda tensor: tensor,
    ) -> None:
        self._statefuls, self._allow_pickle, self._tensor_for = statefuls, allow_pickle, tensor_for
        self._refilled: set[int] = set()
        self.changes: list[Change] = []
        # Called before any change has run, each returns what takes one back.
        self.undo_planners: list[Callable[[], Change]] = []

    def _assign(self, setter: Callable[[Any], object], new: Any, old: Callable[[], Any]) -> None:
        self.changes.append(partial(setter, new))
        self.undo_planners.append(lambda: partial(setter, old()))

    def build(self, node: Any, fresh: Any, path: Path, in_place: bool = False) -> Any:
        """The object for `node`, where the caller had `fresh`.

        The caller's own mappings are refilled. An object's state gets new ones, since those that it
        gave may be its members, and its `load_state_dict` may clear them before it reads.
        """
        if (stateful := self._statefuls.get(id(fresh))) is not None:
            self.changes.append(stateful.prepare(self.build(node, stateful.state, path)))
            self.undo_planners.append(partial(_plan_undo, stateful))
            return fresh
        kind = type(node)
        if kind in SCALARS:
            return node
        if kind is dict and _quantised.is_quantised(fresh):
            return _quantised.restored(fresh, self._mapping(node, None, path, False), path)
        if kind is dict:
            return self._mapping(node, fresh, path, in_place)
        if kind in (list, tuple, set, frozenset):
            return self._items(node, fresh, path, in_place)
        if kind is _C.ByRank:
            return self._per_rank(node, fresh, path, in_place)
        if kind is not _C.Tagged:
            return self._tensor_for(node)
        if node.tag == _values.COUNTER:
            return Counter(self.build(node.inner, None, path))
        if node.tag == _values.DEQUE:
            return deque(self.build(node.inner[0], None, path), node.inner[1])
        return _values.decode(node, path, self._allow_pickle)

    def _may_refill(self, container: object, in_place: bool) -> bool:
        """One container under two keys can take only one of the two saved values."""
        first = id(container) not in self._refilled
        self._refilled.add(id(container))
        return in_place and first

    def _items(self, node: Any, fresh: Any, path: Path, in_place: bool) -> Any:
        given = fresh if isinstance(fresh, (list, tuple)) else ()
        items = [
            self.build(item, given[i] if i < len(given) else None, (*path, i), in_place)
            for i, item in enumerate(node)
        ]
        if type(node) is tuple and hasattr(fresh, "_fields") and len(items) == len(given):
            return type(fresh)(*items)
        # As in DCP, a list of plain values is itself a value, and is replaced.
        holds_more = isinstance(fresh, list) and any(type(item) not in SCALARS for item in fresh)
        if type(node) is list and holds_more and self._may_refill(fresh, in_place):
            self._assign(partial(fresh.__setitem__, slice(None)), items, fresh.copy)
            return fresh
        return type(node)(items)

    def _mapping(self, node: dict[Any, Any], fresh: Any, path: Path, in_place: bool) -> Any:
        given = fresh if isinstance(fresh, Mapping) else {}
        entries = {k if type(k) is str else self.build(k, None, path): v for k, v in node.items()}
        for key in in_visiting_order(entries):
            refill = in_place and not (type(key) is str and key.endswith(_model.EXTRA_STATE))
            entries[key] = self.build(entries[key], given.get(key), (*path, key), refill)
        if isinstance(fresh, MutableMapping) and self._may_refill(fresh, in_place):
            self._assign(partial(_refill, fresh), entries, partial(dict, fresh))
            return fresh
        if type(fresh) is dict or not isinstance(fresh, dict):
            return entries
        # A subclass keeps its type and attributes, such as a defaultdict's factory.
        twin = copy.copy(fresh)
        _refill(twin, entries)
        return twin

    def _per_rank(self, node: _C.ByRank, fresh: Any, path: Path, in_place: bool) -> Any:
        value = fresh.value if isinstance(fresh, PerRank) else fresh
        for own in node.values.values():
            value = self.build(own, value, path, in_place)
        if not (in_place and isinstance(fresh, PerRank)):
            return PerRank(value)
        self._assign(partial(setattr, fresh, "value"), value, lambda: fresh.value)
        return fresh
