"""Chooses units by one of torch's wrapping policies."""

from collections.abc import Collection
from typing import Any

from torch import nn

from .. import _torch_private
from ._state import state_of


def has_forward(module: nn.Module) -> bool:
    return not (
        isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        and type(module).forward is nn.Module.forward
    )


def choose_units(
    root: nn.Module,
    policy: Any,
    ignored_params: Collection[nn.Parameter],
    ignored_modules: Collection[nn.Module] = (),
) -> dict[nn.Module, dict[str, Any]]:
    """The modules below ``root`` to become units, innermost first, with their own arguments."""
    picked = _torch_private.run_wrap_policy(policy, root, set(ignored_modules))
    if picked is None and not callable(policy):
        raise TypeError(
            f"auto_wrap_policy must come from shardkit.fsdp.wrap, not be a {type(policy).__name__}"
        )
    ignored_ids = {id(param) for param in ignored_params}
    chosen: dict[nn.Module, dict[str, Any]] = {}

    def visit(module: nn.Module) -> int:
        """Returns how many of the module's elements are now in units."""
        if module in ignored_modules:
            return 0
        numel = sum(p.numel() for p in module.parameters() if id(p) not in ignored_ids)
        if module in chosen or state_of(module) is not None:
            return numel
        if picked is None and not policy(module=module, recurse=True, nonwrapped_numel=numel):
            return 0
        taken = sum(visit(child) for child in module.children())
        if module is root or not has_forward(module):
            return taken
        if picked is not None:
            wanted = module in picked
        else:
            wanted = policy(module=module, recurse=False, nonwrapped_numel=numel - taken)
        if wanted:
            chosen[module] = {} if picked is None else picked[module]
        return numel if wanted else taken

    visit(root)
    return chosen
