"""A model's state under the plain model's keys, in time linear in their number.

These walks call the hooks that nn.Module's would, but pass through wrappers.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._mesh import device_of
from shardkit.checkpoint import _hints, _shards

EXTRA_STATE = "_extra_state"


def unwrap(module: nn.Module) -> nn.Module:
    while True:
        children = private.children_of(module)
        if isinstance(module, (DistributedDataParallel, DataParallel)):
            inner = children["module"]
        elif private.FSDP1_WRAPPED in vars(module):
            inner = vars(module)[private.FSDP1_WRAPPED]
        elif private.FSDP1_WRAPPED in children:
            raise _C.Error(
                "the model is wrapped in PyTorch's FullyShardedDataParallel, whose parameters are "
                "flat; use shardkit.fsdp's, or fully_shard"
            )
        elif children:
            inner = next((children[n] for n in private.WRAPPED_NAMES if n in children), None)
        else:
            return module
        if inner is None:
            return module
        module = inner


def plain_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module with the prefix of its keys; a shared one under each of its names."""
    pending = [("", model)]
    while pending:
        prefix, module = pending.pop()
        module = unwrap(module)
        yield prefix, module
        for name, child in reversed(private.children_of(module).items()):
            if child is not None:
                pending.append((f"{prefix}{name}.", child))


def plain_parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for prefix, module in plain_modules(model):
        for name, parameter in private.parameters_of(module).items():
            if parameter is not None:
                yield prefix + name, parameter


def _overrides(module: nn.Module, method: str) -> bool:
    kind = type(module)
    # shardkit's modules override methods only to serve callers that do not come through here.
    return getattr(kind, method) is not getattr(nn.Module, method) and any(
        method in vars(base)
        and base is not nn.Module
        and not base.__module__.startswith("shardkit.")
        for base in kind.__mro__
    )


def _real_prefixes(module: nn.Module, real: str, plain: str, found: dict[str, str]) -> None:
    found[real] = plain
    wraps = unwrap(module) is not module and private.FSDP1_WRAPPED not in vars(module)
    for name, child in private.children_of(module).items():
        if child is not None:
            _real_prefixes(child, f"{real}{name}.", plain if wraps else f"{plain}{name}.", found)


def _plain_keys(module: nn.Module, keys: Any) -> dict[str, str]:
    """For a module that makes its own state dict, in which wrappers below it may show."""
    prefixes: dict[str, str] = {}
    _real_prefixes(module, "", "", prefixes)
    renamed = {}
    for key in keys:
        cut = len(key)
        while key[:cut] not in prefixes:
            cut = key.rfind(".", 0, cut - 1) + 1
        renamed[key] = prefixes[key[:cut]] + key[cut:]
    return renamed


def _takes_keep_vars(module: nn.Module) -> bool:
    parameters = inspect.signature(module.state_dict).parameters.values()
    return any(p.name == "keep_vars" or p.kind is p.VAR_KEYWORD for p in parameters)


def _collect(module: nn.Module, out: dict[str, Any], prefix: str, keep_vars: bool) -> None:
    module = unwrap(module)
    if _overrides(module, "state_dict"):
        lends = _takes_keep_vars(module)
        own = module.state_dict(keep_vars=keep_vars) if lends else module.state_dict()
        out.update({prefix + plain: own[key] for key, plain in _plain_keys(module, own).items()})
        return
    private.begin_state_dict(module, out, prefix, keep_vars)
    for name, child in private.children_of(module).items():
        if child is not None:
            _collect(child, out, f"{prefix}{name}.", keep_vars)
    private.end_state_dict(module, out, prefix)


def live_state(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors, not detached."""
    out: dict[str, Any] = OrderedDict()
    private.set_versions(out, OrderedDict())
    _collect(model, out, "", keep_vars=True)
    return out


def detached_state(model: nn.Module) -> dict[str, Any]:
    state = live_state(model)
    for key, value in state.items():
        if isinstance(value, DTensor):
            # DTensor's own detach goes through its dispatcher, at several times the cost.
            state[key] = private.dtensor_like(value, private.local_of(value).detach())
        elif isinstance(value, torch.Tensor):
            state[key] = value.detach()
    return state


def mark_members(model: nn.Module, state: dict[str, Any]) -> None:
    for prefix, module in plain_modules(model):
        for name in private.saved_buffers_of(module):
            if isinstance(tensor := state.get(prefix + name), torch.Tensor):
                _hints.buffers.add(tensor)
        for name, parameter in private.parameters_of(module).items():
            tensor = state.get(prefix + name)
            if parameter is not None and type(tensor) is torch.Tensor:
                _hints.parameters.add(tensor)


def materialise(target: torch.Tensor, device: torch.device) -> None:
    """Gives a meta tensor memory. It stays the same object, so ties and optimizers hold."""
    real = _shards.empty_like(target, target.dtype, _shards.home_of(target, device))
    if isinstance(target, nn.Parameter):
        real = nn.Parameter(real, target.requires_grad)
    vars(real).update(vars(target))
    torch.utils.swap_tensors(target, real)  # type: ignore[no-untyped-call]


class _Loader:
    def __init__(self, versions: Mapping[str, Any]) -> None:
        self.versions = versions
        self.keys = private.IncompatibleKeys([], [])
        self.errors: list[str] = []

    def load(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        module = unwrap(module)
        # As in PyTorch, a `load_state_dict` of its own is called only on the root.
        if _overrides(module, "state_dict") or (
            not prefix and _overrides(module, "load_state_dict")
        ):
            self._load_own_form(module, state, prefix)
            return
        versions = dict(self.versions.get(prefix[:-1], {}))
        arguments = (state, prefix, versions, True, *self.keys, self.errors)
        if _overrides(module, private.LOADER):
            self._shard_for_own_loader(module, state, prefix)
            private.run_own_loader(module, *arguments)
        else:
            private.run_load_pre_hooks(module, *arguments)
            self._load_members(module, state, prefix)
        if children := private.children_of(module):
            below: dict[str, dict[str, Any]] = {name: {} for name in children}
            for key, value in state.items():
                name, dot, _ = key[len(prefix) :].partition(".")
                if dot and name in below and key.startswith(prefix):
                    below[name][key] = value
            for name, child in children.items():
                if child is not None:
                    self.load(child, below[name], f"{prefix}{name}.")
        private.run_load_post_hooks(module, self.keys)

    def _load_own_form(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        own = module.state_dict()
        real = {plain: key for key, plain in _plain_keys(module, own).items()}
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
            found.extend(prefix + plain for plain in _plain_keys(module, keys).values())

    @staticmethod
    def _shard_for_own_loader(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for name, target in _members(module).items():
            if prefix + name in state:
                state[prefix + name] = _placed_like(target, state[prefix + name])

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
            elif value.is_meta and not target.is_meta:
                self.errors.append(f'"{key}" is on the meta device in the state dict')
            elif value is not target:
                _shards.copy_into(target, value)
        known = members.keys() | private.children_of(module).keys()
        if type(module).set_extra_state is not nn.Module.set_extra_state:
            known.add(EXTRA_STATE)
            if prefix + EXTRA_STATE in state:
                module.set_extra_state(state[prefix + EXTRA_STATE])
            else:
                self.keys.missing_keys.append(prefix + EXTRA_STATE)
        for key in state:
            name, dot, _ = key[len(prefix) :].partition(".")
            if name not in known or bool(dot) != (name in private.children_of(module)):
                self.keys.unexpected_keys.append(key)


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


def _give_memory(live: Mapping[str, Any], given: dict[str, Any]) -> None:
    """To the meta tensors that `given` has values for."""
    meta = {k: t for k, t in live.items() if isinstance(t, torch.Tensor) and t.is_meta}
    if not meta:
        return
    offered = {k: v for k in meta if isinstance(v := given.get(k), torch.Tensor)}
    values = {id(meta[key]): value for key, value in offered.items() if not value.is_meta}
    # What is not sharded goes where the shards compute.
    sharded = next((t for t in live.values() if isinstance(t, DTensor)), None)
    home = None if sharded is None else device_of(sharded.device_mesh)
    for key, value in offered.items():
        target = meta[key]
        # Published weights hold a tied weight under one name, and a load leaves the others meta.
        given[key] = real = values.get(id(target), value) if value.is_meta else value
        if target.is_meta and not real.is_meta and real.shape == target.shape:
            materialise(target, home or real.device)


@torch.no_grad()
def load_state(
    model: nn.Module, state: Mapping[str, Any], *, strict: bool, may_lack: set[str]
) -> private.IncompatibleKeys:
    given = dict(state)
    _give_memory(live_state(model), given)
    loader = _Loader(private.versions_of(state) or {})
    loader.load(model, given, "")
    missing = [key for key in loader.keys.missing_keys if key not in may_lack]
    unexpected = loader.keys.unexpected_keys
    for kind, keys in (("Unexpected", unexpected), ("Missing", missing)):
        if strict and keys:
            listed = ", ".join(f'"{key}"' for key in keys)
            loader.errors.insert(0, f"{kind} key(s) in state_dict: {listed}")
    if loader.errors:
        raise _C.Error("set_model_state_dict: " + "\n  ".join(loader.errors))
    return private.IncompatibleKeys(missing, unexpected)
