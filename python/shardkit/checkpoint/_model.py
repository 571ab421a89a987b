"""A model's state under the plain model's keys, in time linear in their number.

These walks call the hooks that nn.Module's would, but pass through wrappers.
"""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel

from shardkit import _C
from shardkit import _torch_private as private

EXTRA_STATE = "_extra_state"
# A note on a state dict's tensor, so that it stays known in any mapping that the tensor is put in.
ROLE = "_shardkit_role"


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


def overrides(module: nn.Module, method: str) -> bool:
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


def plain_keys(module: nn.Module, keys: Any) -> dict[str, str]:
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


def _collect(module: nn.Module, out: dict[str, Any], prefix: str) -> None:
    module = unwrap(module)
    if overrides(module, "state_dict"):
        own = module.state_dict(keep_vars=True) if _takes_keep_vars(module) else module.state_dict()
        out.update({prefix + plain: own[key] for key, plain in plain_keys(module, own).items()})
        return
    private.begin_state_dict(module, out, prefix)
    for name, child in private.children_of(module).items():
        if child is not None:
            _collect(child, out, f"{prefix}{name}.")
    private.end_state_dict(module, out, prefix)


def live_state(model: nn.Module) -> dict[str, Any]:
    """The model's own tensors, not detached."""
    out: dict[str, Any] = OrderedDict()
    private.set_versions(out, OrderedDict())
    _collect(model, out, "")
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


def note_roles(model: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """A buffer may differ by rank, and a load must find it and each parameter in their shapes."""
    for prefix, module in plain_modules(model):
        for name in private.saved_buffers_of(module):
            if isinstance(tensor := state.get(prefix + name), torch.Tensor):
                private.set_note(tensor, ROLE, _C.Role.BUFFER)
        for name, parameter in private.parameters_of(module).items():
            if parameter is not None and type(tensor := state.get(prefix + name)) is torch.Tensor:
                private.set_note(tensor, ROLE, _C.Role.PARAMETER)
    return state
