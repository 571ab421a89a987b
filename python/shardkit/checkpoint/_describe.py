"""Python objects as a tree for the engine, and for a load the request: how to fill that tree."""

import itertools
import pickle
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._C import LoadMode, Role, Tagged
from shardkit._subclasses import unwrapped
from shardkit.checkpoint import _full, _model, _model_load, _optimizer, _quantised, _shards, _values
from shardkit.checkpoint._optimizer import OptimizerStateDict, ParamLayouts
from shardkit.checkpoint._optimizer_load import Assignment, has_own_loader
from shardkit.checkpoint._values import SCALARS, Path, PerRank, quoted

Change = Callable[[], object]

_BY_POSITION = (
    "{} of an optimizer's parameters, the first of {}, belong to no module in the state, so its "
    "state is keyed by position and depends on their order; put them in a module to key it by name"
)


class Restorable(NamedTuple):
    """An object with state of its own, such as a module."""

    state: Any
    # Checks a loaded state, whose tensors may be unread, and returns what will restore it.
    prepare: Callable[[Any], Change]
    # Whether restoring runs the user's code, which may raise once tensors have been written.
    runs_user_code: bool


def in_visiting_order(keys: Iterable[Any]) -> list[Any]:
    """Getters and setters may communicate, so all ranks must call them in one order."""
    return sorted(keys, key=str)


def _is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    stateful = all(map(callable, methods)) and not isinstance(value, type)
    return stateful or isinstance(value, torch.Generator)


def _modules_in(value: object, path: Path = ()) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(value, nn.Module):
        yield ".".join(map(str, path)), value
    elif isinstance(value, (dict, list, tuple)) and len(path) < 8:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _modules_in(item, (*path, key))


def optimizers_in(value: Any, depth: int = 4) -> Iterator[Optimizer]:
    """Among an object's attributes. Only the start of a container is searched: it may be data."""
    if isinstance(value, Optimizer):
        yield value
    if depth > 0 and not isinstance(value, (type, ModuleType)):
        members = (
            value if isinstance(value, (dict, list, tuple)) else getattr(value, "__dict__", ())
        )
        for member in itertools.islice(
            members.values() if isinstance(members, dict) else members, 256
        ):
            yield from optimizers_in(member, depth - 1)


class Description:
    def __init__(
        self, state: object, out: _C.StateDict, rank: int, loading: bool, allow_pickle: bool
    ) -> None:
        self.out, self.rank, self.loading, self.allow_pickle = out, rank, loading, allow_pickle
        self.tensors: list[torch.Tensor] = []  # By their positions in `out`.
        self.partial: list[DTensor] = []
        self.statefuls: dict[int, Restorable] = {}  # By the object's id.
        self.warnings: list[str] = []
        # Whether a load cannot tell how some optimizer's state should be sharded.
        self.lacks_placements = False
        self._root = state
        self._enclosing: list[object] = []  # The objects whose state is being described.
        self._layouts = _shards.Layouts()
        self._refused: list[str] = []
        self._open: set[int] = set()
        tree = self._node(state, ())
        if self._refused:
            raise _C.Error("\n  ".join(self._refused))
        self.out.set_tree(tree)

    def _request(self, path: Path, mode: LoadMode) -> None:
        if self.loading:
            self.out.request_mode(path, mode)

    def _tensor(self, tensor: torch.Tensor, path: Path, role: Role = Role.VALUE) -> object:
        local, layout = tensor, None
        if isinstance(tensor, DTensor):
            if any(p.is_partial() for p in tensor.placements):
                self.partial.append(tensor)
                reduced = [Replicate() if p.is_partial() else p for p in tensor.placements]
                tensor = tensor if self.loading else tensor.redistribute(placements=reduced)
            try:
                layout = self._layouts.of(tensor)
            except _C.Error as error:
                self._refused.append(f"{quoted(path)}: {error}")
                return None
            local = private.local_of(tensor)
        if private.is_ordinary_tensor(local := unwrapped(local)):
            self.tensors.append(tensor)
            return self.out.add(local, layout, getattr(local, _model.ROLE, role))
        if _quantised.is_quantised(tensor):
            return self._inner_tensors(tensor, path)
        self._refused.append(
            f"{quoted(path)} is a {type(local).__name__} with no __tensor_flatten__, so save the "
            "tensors that it is made of"
        )
        return None

    def _inner_tensors(self, tensor: torch.Tensor, path: Path) -> object:
        nodes = {}
        for key, (_, inner, layout) in _quantised.entries_of(tensor).items():
            if not private.is_ordinary_tensor(inner):
                self._refused.append(f"{quoted((*path, key))} is a subclass inside a subclass")
                return None
            self.tensors.append(inner)
            nodes[key] = self.out.add(inner, layout, Role.VALUE)
        return nodes

    def _node(self, value: Any, path: Path) -> Any:
        if type(value) in SCALARS:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if id(value) in self._open or len(self._open) > 100:
            raise _C.Error(
                f"{quoted(path)} contains itself, or is nested deeper than the limit of 100"
            )
        self._open.add(id(value))
        node = self._container(value, path)
        self._open.remove(id(value))
        return node

    def _container(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in (list, tuple, set, frozenset):
            return kind(self._items(value, path))
        if kind is not dict and _is_stateful(value):
            return self._stateful(value, path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if kind is PerRank:
            # The caller may keep only the tensor, so that is filled where it is.
            in_place = isinstance(value.value, torch.Tensor) and not self._enclosing
            self._request(path, LoadMode.OWN_KEYS if in_place else LoadMode.AS_SAVED)
            return _C.ByRank({self.rank: self._node(value.value, path)})
        if kind is deque:
            return Tagged(_values.DEQUE, (self._items(value, (*path, 0)), value.maxlen))
        if (encoded := _values.encode(value)) is not None:
            return encoded
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return tuple(self._items(value, path))
        if self.loading:
            return None
        if self.allow_pickle:
            return Tagged(_values.PICKLE, pickle.dumps(value))
        self._refused.append(
            f"{quoted(path)} is a {kind.__module__}.{kind.__qualname__}, which is not plain data; "
            "give it state_dict and load_state_dict, or pass allow_pickle=True to save and load"
        )
        return None

    def _items(self, items: Any, path: Path) -> list[Any]:
        return [
            item if type(item) in SCALARS else self._node(item, (*path, position))
            for position, item in enumerate(items)
        ]

    def _mapping(self, mapping: Mapping[Any, Any], path: Path) -> Any:
        nodes = dict(mapping.items())
        keys = {key: self._node(key, path) for key in nodes if type(key) is not str}
        # `Module.state_dict` does not say which entries are buffers. So any that may be one is
        # saved for each rank if it differs; only those known to be parameters are refused.
        may_have_buffers = not self.loading and private.versions_of(mapping) is not None
        for key in in_visiting_order(k for k, value in nodes.items() if type(value) not in SCALARS):
            value, below = nodes[key], (*path, keys.get(key, key))
            if (
                may_have_buffers
                and type(value) is torch.Tensor
                and not key.endswith(_model.EXTRA_STATE)
            ):
                nodes[key] = self._tensor(value, below, Role.BUFFER)
            else:
                nodes[key] = self._node(value, below)
        if keys:
            nodes = {keys.get(key, key): node for key, node in nodes.items()}
        if self.loading:
            self._request_mapping(mapping, path)
        return Tagged(_values.COUNTER, nodes) if isinstance(mapping, Counter) else nodes

    def _request_mapping(self, mapping: Mapping[Any, Any], path: Path) -> None:
        if isinstance(mapping, _full.OnRankZero):
            self._request(path, LoadMode.NOTHING)
        elif isinstance(mapping, OptimizerStateDict):
            self._request_optimizer(mapping.layouts, path)
        elif private.versions_of(mapping) is not None:
            self._request(path, LoadMode.OWN_KEYS if mapping else LoadMode.AS_SAVED)
        elif isinstance(mapping, Counter):
            self._request(path, LoadMode.AS_SAVED)
        elif (members := _optimizer.members_of(mapping)) is not None:
            # It is a copy of a getter's state dict, or PyTorch's.
            self.lacks_placements |= any(type(key) is int for group in members for key in group)
            self._request(path, LoadMode.AS_SAVED if self._enclosing else LoadMode.SAVED_KEYS)
        elif options := [k for k in mapping if type(k) is str and k.startswith("param_groups.")]:
            names = {key.partition(".")[2].rpartition(".")[0] for key in options}
            if (layouts := self._merged_layouts(names)) is not None:
                self._request_optimizer(layouts, path)
            else:
                self._request(path, LoadMode.AS_SAVED)

    def _merged_layouts(self, names: set[str]) -> ParamLayouts | None:
        """For the flattened state dicts that an object merged. None unless its optimizers account
        for every parameter's name, each in one way."""
        merged = ParamLayouts({}, flat=True)
        for optimizer in optimizers_in(self._enclosing[-1:], depth=5):
            layouts = vars(optimizer).get(_optimizer.LAST_LAYOUTS)
            if layouts is None or not layouts.flat or not layouts.parameters.keys() <= names:
                continue
            for name, parameter in layouts.parameters.items():
                if merged.parameters.setdefault(name, parameter)[0] is not parameter[0]:
                    return None
        return merged if merged.parameters.keys() == names else None

    def _request_optimizer(self, layouts: ParamLayouts, path: Path) -> None:
        parameters = [
            (name, self._tensor(_as_pattern(p), path), elementwise)
            for name, (p, elementwise) in layouts.parameters.items()
        ]
        if not self._refused:
            self.out.request_optimizer(path, layouts.flat, parameters)

    def _stateful(self, value: Any, path: Path) -> Any:
        if id(value) not in self.statefuls:
            self.statefuls[id(value)] = self._stateful_of(value, path)
        if not isinstance(value, nn.Module):
            self._request(path, LoadMode.AS_SAVED)
        self._enclosing.append(value)
        node = self._node(self.statefuls[id(value)].state, path)
        self._enclosing.pop()
        return node

    def _stateful_of(self, value: Any, path: Path) -> Restorable:
        if isinstance(value, nn.Module):
            return Restorable(
                _model.note_roles(value, _model.detached_state(value)),
                lambda loaded: partial(_model_load.load_state, value, loaded, True, set()),
                self.loading and _model_load.may_refuse_state(value),
            )
        if isinstance(value, torch.Generator):
            return Restorable(value.get_state(), partial(_prepare_generator, value, path), False)
        own = value.state_dict()
        if isinstance(value, Optimizer) and _optimizer.has_stock_layout(value, own):
            return self._stateful_of_optimizer(value, own)
        only_assigns = getattr(type(value), "load_state_dict", None) is LRScheduler.load_state_dict
        return Restorable(
            own, lambda loaded: partial(value.load_state_dict, loaded), not only_assigns
        )

    def _stateful_of_optimizer(self, optimizer: Optimizer, own: dict[str, Any]) -> Restorable:
        scopes = [self._root, *(self.statefuls[id(stateful)].state for stateful in self._enclosing)]
        names = _optimizer.Names(dict(itertools.chain(*map(_modules_in, scopes))), [optimizer])
        if unnamed := names.unnamed:
            if self.rank == 0:
                self.warnings.append(_BY_POSITION.format(len(unnamed), list(unnamed[0].shape)))
            names = _optimizer.Names({}, [optimizer])
        state = OptimizerStateDict(_optimizer.keyed_by_name(names, own))
        state.layouts = names.layouts()
        return Restorable(
            state, lambda loaded: Assignment(names, loaded, True).apply, has_own_loader(optimizer)
        )


def _as_pattern(parameter: torch.Tensor) -> torch.Tensor:
    """What shows the engine how a parameter's state is sharded."""
    if _quantised.is_quantised(parameter):
        local = private.local_of(parameter)
        blank = torch.empty((), dtype=local.dtype, device=local.device).expand(local.shape)
        return private.dtensor_like(parameter, blank) if isinstance(parameter, DTensor) else blank
    # A meta parameter cannot be given memory while the engine refers to it.
    return parameter.detach() if parameter.is_meta else parameter


def _prepare_generator(generator: torch.Generator, path: Path, loaded: Any) -> Change:
    own = generator.get_state()
    if not isinstance(loaded, torch.Tensor) or (loaded.shape, loaded.dtype) != (
        own.shape,
        own.dtype,
    ):
        raise _C.Error(f"{quoted(path)} was not saved from a generator on {generator.device.type}")
    return partial(generator.set_state, loaded)
