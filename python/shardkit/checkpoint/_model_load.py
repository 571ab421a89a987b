"""Giving a model its state, so that one that does not fit changes nothing."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._mesh import device_of
from shardkit._subclasses import inner_tensors, marks_of, unwrapped
from shardkit.checkpoint import _full, _shards
from shardkit.checkpoint._model import (
    EXTRA_STATE,
    live_state,
    overrides,
    plain_keys,
    plain_modules,
    unwrap,
)
from shardkit.checkpoint._quantised import is_quantised
from shardkit.checkpoint._ranks import fail_together
from shardkit.checkpoint._values import copy_tree


def _materialise(target: torch.Tensor, device: torch.device) -> None:
    """Gives a meta tensor memory. It stays the same object, so ties and optimizers hold."""
    real = _shards.empty_like(target, target.dtype, _shards.home_of(target, device))
    if isinstance(target, nn.Parameter):
        real = nn.Parameter(real, target.requires_grad)
    vars(real).update(marks_of(target))
    torch.utils.swap_tensors(target, real)  # type: ignore[no-untyped-call]


def _has_own_form(module: nn.Module, prefix: str) -> bool:
    # As in PyTorch, a `load_state_dict` of its own is called only on the root.
    return overrides(module, "state_dict") or (not prefix and overrides(module, "load_state_dict"))


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).set_extra_state is not nn.Module.set_extra_state


def _judges_its_keys(module: nn.Module, prefix: str) -> bool:
    """Whether only running its code can tell if a state fits it."""
    return (
        _has_own_form(module, prefix)
        or overrides(module, private.LOADER)
        or private.has_module_load_hooks(module)
    )


def may_refuse_state(model: nn.Module) -> bool:
    """Whether it runs code of its own when it is given a state."""
    return any(
        _judges_its_keys(m, prefix) or _has_extra_state(m) for prefix, m in plain_modules(model)
    )


class _Loader:
    """Copies wait until the whole state is known to fit. A module's own code may expect those
    before it to be done, so from the first such module on they happen at once, after a backup."""

    def __init__(self, model: nn.Module, state: Mapping[str, Any]) -> None:
        self.live, self.given = live_state(model), dict(state)
        self.versions = private.versions_of(state) or {}
        self.keys = private.IncompatibleKeys([], [])
        self.errors: list[str] = []
        self._waiting: list[Callable[[], object]] | None = _plan_memory(self.live, self.given)
        self._undo: list[Callable[[], object]] = []

    def flush(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for change in waiting:
            change()

    def undo(self) -> None:
        for change in self._undo:
            change()

    def _stop_waiting(self) -> None:
        if self._waiting is None:
            return
        targets = (t for key, t in self.live.items() if not _is_in_place(self.given.get(key), t))
        self._undo.append(_back_up(targets).put_back)
        self.flush()

    def _copy(self, key: str, target: torch.Tensor, value: torch.Tensor) -> None:
        if value.is_meta and not target.is_meta:
            self.errors.append(f'"{key}" is on the meta device in the state dict')
        elif self._waiting is None:
            _shards.copy_into(target, value)
        else:
            self._waiting.append(partial(_shards.copy_into, target, value))

    def _set_extra_state(self, module: nn.Module, value: Any) -> None:
        self._stop_waiting()
        if overrides(module, "get_extra_state"):
            before = copy_tree(module.get_extra_state(), torch.clone)
            self._undo.append(partial(module.set_extra_state, before))
        module.set_extra_state(value)

    def raise_problems(self, strict: bool, may_lack: set[str]) -> None:
        self.keys.missing_keys[:] = [key for key in self.keys.missing_keys if key not in may_lack]
        found = [
            f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in keys)
            for kind, keys in zip(("Missing", "Unexpected"), self.keys, strict=True)
            if strict and keys
        ]
        if found or self.errors:
            raise _C.Error("set_model_state_dict: " + "\n  ".join(found + self.errors))

    def load(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        module = unwrap(module)
        if _judges_its_keys(module, prefix):
            self._stop_waiting()
            if _has_own_form(module, prefix):
                self._load_own_form(module, state, prefix)
                return
        versions = dict(self.versions.get(prefix[:-1], {}))
        arguments = (state, prefix, versions, True, *self.keys, self.errors)
        if overrides(module, private.LOADER):
            for name, target in _members(module).items():
                if prefix + name in state:
                    state[prefix + name] = _placed_like(target, state[prefix + name])
            private.run_own_loader(module, *arguments)
        else:
            private.run_load_pre_hooks(module, *arguments)
            self._load_members(module, state, prefix)
        self._load_children(module, state, prefix)
        private.run_load_post_hooks(module, self.keys)

    def _load_children(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        if children := private.children_of(module):
            below: dict[str, dict[str, Any]] = {name: {} for name in children}
            for key, value in state.items():
                name, dot, _ = key[len(prefix) :].partition(".")
                if dot and name in below and key.startswith(prefix):
                    below[name][key] = value
            for name, child in children.items():
                if child is not None:
                    self.load(child, below[name], f"{prefix}{name}.")

    def _load_own_form(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        own = module.state_dict()
        real = {plain: key for key, plain in plain_keys(module, own).items()}
        given = {real.get(k[len(prefix) :], k[len(prefix) :]): v for k, v in state.items()}
        given = {key: _placed_like(own.get(key), value) for key, value in given.items()}
        self.errors += [
            f'"{prefix}{key}" is on the meta device, and {type(module).__name__}.state_dict does '
            "not give its own tensors; call to_empty first"
            for key, target in own.items()
            if getattr(target, "is_meta", False) and not getattr(given.get(key), "is_meta", True)
        ]
        missing = [key for key in own if key not in given]
        unexpected = [key for key in given if key not in own]
        # The module knows best, since it may rename keys; but not every override answers.
        answer = module.load_state_dict(given, strict=False)
        if isinstance(answer, private.IncompatibleKeys):
            missing, unexpected = answer
        for found, keys in zip(self.keys, (missing, unexpected), strict=True):
            found.extend(prefix + plain for plain in plain_keys(module, keys).values())

    def _load_members(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        members = _members(module)
        for name, target in members.items():
            key = prefix + name
            if key not in state:
                self.keys.missing_keys.append(key)
            elif not isinstance(value := state[key], torch.Tensor):
                self.errors.append(f'"{key}" is a {type(value).__name__} and not a tensor')
            elif value.shape != target.shape:
                self.errors.append(
                    f'size mismatch: "{key}" is {list(value.shape)} in the state dict '
                    f"but {list(target.shape)} in the model"
                )
            elif value is not target:
                self._copy(key, target, value)
        known = members.keys() | private.children_of(module).keys()
        if _has_extra_state(module):
            known.add(EXTRA_STATE)
            if prefix + EXTRA_STATE in state:
                self._set_extra_state(module, state[prefix + EXTRA_STATE])
            else:
                self.keys.missing_keys.append(prefix + EXTRA_STATE)
        for key in state:
            name, dot, _ = key[len(prefix) :].partition(".")
            if name not in known or bool(dot) != (name in private.children_of(module)):
                self.keys.unexpected_keys.append(key)


def _memory_of(value: object) -> torch.Tensor | None:
    """The local tensor, if its values lie densely in its own storage."""
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value):
        return None
    local = unwrapped(private.local_of(value))
    dense = local.layout is torch.strided and not (local.is_nested or local.is_quantized)
    return local if dense and private.is_ordinary_tensor(local) else None


def _is_in_place(value: object, target: object) -> bool:
    given, own = _memory_of(value), _memory_of(target)
    return given is not None and own is not None and given.data_ptr() == own.data_ptr()


def _back_up(values: Iterable[Any]) -> _C.Backup:
    backup = _C.Backup()
    for value in values:
        inner = inner_tensors(private.local_of(value)).values() if is_quantised(value) else [value]
        for local in map(_memory_of, inner):
            if local is not None:
                backup.add(local)
    return backup


def _members(module: nn.Module) -> dict[str, torch.Tensor]:
    parameters = {n: p for n, p in private.parameters_of(module).items() if p is not None}
    return {**parameters, **private.saved_buffers_of(module)}


def _placed_like(target: object, value: object) -> object:
    """`value` in a form that `target.copy_` takes."""
    if not (isinstance(target, torch.Tensor) and isinstance(value, torch.Tensor)):
        return value
    if value.shape != target.shape or isinstance(target, DTensor) == isinstance(value, DTensor):
        return value
    placed = _shards.empty_like(target, value.dtype, target.device)
    _shards.copy_into(placed, value)
    return placed


def _plan_memory(live: Mapping[str, Any], given: dict[str, Any]) -> list[Callable[[], object]]:
    """The changes that give memory to the meta tensors that `given` has values for."""
    meta = {k: t for k, t in live.items() if isinstance(t, torch.Tensor) and t.is_meta}
    if not meta:
        return []
    offered = {k: v for k in meta if isinstance(v := given.get(k), torch.Tensor)}
    values = {id(meta[key]): value for key, value in offered.items() if not value.is_meta}
    # What is not sharded goes where the shards compute.
    sharded = next((t for t in live.values() if isinstance(t, DTensor)), None)
    home = None if sharded is None else device_of(sharded.device_mesh)
    changes: dict[int, Callable[[], object]] = {}
    for key, value in offered.items():
        target = meta[key]
        # Published weights hold a tied weight under one name, and a load leaves the others meta.
        given[key] = real = values.get(id(target), value) if value.is_meta else value
        if not real.is_meta and real.shape == target.shape:
            changes[id(target)] = partial(_materialise, target, home or real.device)
    return list(changes.values())


@torch.no_grad()
def load_state(
    model: nn.Module,
    state: Mapping[str, Any],
    strict: bool,
    may_lack: set[str],
    mesh: _C.Mesh | None = None,
) -> private.IncompatibleKeys:
    """With a mesh, a failure on one of its ranks is a failure on all."""
    loader = _Loader(model, state)
    try:
        with fail_together(mesh, "set_state_dict") if mesh else contextlib.nullcontext():
            loader.load(model, loader.given, "")
            loader.raise_problems(strict, may_lack)
    except Exception:
        loader.undo()
        raise
    loader.flush()
    return loader.keys


def load_from_rank_0(
    model: nn.Module, state: Mapping[str, Any], strict: bool, may_lack: set[str]
) -> private.IncompatibleKeys:
    """The tensors arrive in the model's own, so that no rank holds a second copy of its shards."""
    broadcast = _full.Broadcast(state)
    outline, mesh = broadcast.outline, broadcast.mesh
    targets = {
        key: target
        for key, target in live_state(model).items()
        if (isinstance(target, DTensor) or _memory_of(target) is not None)
        and not is_quantised(target)
        and getattr(outline.get(key), "shape", None) == target.shape
        and not key.endswith(EXTRA_STATE)
    }
    may_refuse = mesh.any("set_state_dict", may_refuse_state(model))
    if not may_refuse:
        # Given its own tensors, the model only checks the keys and shapes.
        load_state(model, {**outline, **targets}, strict, may_lack, mesh)
    backup = _back_up(targets.values() if may_refuse else ())
    for target in targets.values():
        if target.is_meta:
            _materialise(target, broadcast.device)
    try:
        received = broadcast.receive({id(outline[key]): t for key, t in targets.items()})
        return load_state(model, received, strict, may_lack, mesh)
    except Exception:
        backup.put_back()
        raise
