"""Refuses a step on parameters that lie around the units and in none, whose gradients differ.

No unit reduces them, so the ranks' copies would drift apart. A prompt encoder that is wrapped
around a sharded model is such a case, and so is a model of which only the blocks were sharded.
"""

import gc
from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from .. import _torch_private
from ._param import fsdp_param_of
from ._scan import ModuleScan
from ._state import living_states


def wrappers_holding(params: Sequence[torch.Tensor]) -> list[nn.Module]:
    """The outermost modules that are no units, and hold one of the parameters beside a unit."""
    wanted = {id(p) for p in params if type(p) is nn.Parameter and fsdp_param_of(p) is None}
    for state in living_states() if wanted else ():
        wanted -= {id(getattr(*place, None)) for place in state.living_ignored_places()}
    if not wanted or not living_states():
        return []
    # Modules do not know their parents.
    modules = [m for m in gc.get_objects() if issubclass(type(m), nn.Module)]
    modules = [m for m in modules if _torch_private.PARAMETERS in vars(m)]
    inner = {id(child) for module in modules for child in module.children()}
    scans = [
        (module, ModuleScan([module], ()))
        for module in modules
        if id(module) not in inner and not isinstance(module, FSDPModule)
    ]
    return [m for m, scan in scans if scan.children and not wanted.isdisjoint(scan.found)]


def awaits_gradients(wrapper: nn.Module | None) -> bool:
    """Whether no rank has any to compare yet. Every rank of the wrapper's units must call it."""
    scan = None if wrapper is None else ModuleScan([wrapper], ())
    if scan is None or not scan.children:
        return False
    mesh = next(iter(scan.children.values()))[1].mesh
    sums = {
        found.name: None if found.param.grad is None else found.param.grad.abs().sum().item()
        for found in scan.found.values()
        if type(found.param) is nn.Parameter and found.param.requires_grad
    }
    if mesh.all_equal("step", repr(sums)):
        return not any(sums.values())
    name = next((name for name in sums if not mesh.all_equal("step", repr(sums[name]))), "")
    raise RuntimeError(
        f"step: ranks have different gradients for {name!r} of a {type(wrapper).__name__}, since "
        "it lies in no unit. Call fully_shard on that module too, and list in ignored_params what "
        "each rank is to train by itself"
    )
