"""Shows unsharded weights as a module's attributes, while it lists its sharded parameters.

FSDP2 leaves some units unsharded between forward and backward, and programs compute with their
weights there. Optimizers, state dicts and clipping must still get the shards.
"""

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import nn

from .. import _torch_private
from ._param import FSDPParam


class UnshardedAttributes(MutableMapping[str, Any]):
    """Stands in for ``module._parameters``. Only a look-up by name gives an unsharded one."""

    def __init__(self, registered: dict[str, Any]) -> None:
        self.registered = registered
        self.params: dict[str, FSDPParam] = {}
        #: By name, both forms of one that was replaced. functional_call puts back what it read.
        self.replaced: dict[str, tuple[Any, Any]] = {}
        self.spared = False

    def __getitem__(self, name: str) -> Any:
        param, fsdp_param = self.registered[name], self.params.get(name)
        if fsdp_param is None or param is not fsdp_param.sharded:
            return param
        return (
            fsdp_param.unsharded
            if torch.compiler.is_dynamo_compiling() or fsdp_param.is_shown()
            else param
        )

    def __setitem__(self, name: str, value: Any) -> None:
        fsdp_param = self.params.get(name)
        if name in self.replaced and value is self.replaced[name][0]:
            value = self.replaced.pop(name)[1]
        elif fsdp_param is not None and value is fsdp_param.unsharded:
            value = fsdp_param.sharded
        elif fsdp_param is not None and value is not fsdp_param.sharded:
            self.replaced[name] = fsdp_param.unsharded, fsdp_param.sharded
            self.spared = False
        self.registered[name] = value

    def __delitem__(self, name: str) -> None:
        del self.registered[name]

    def __contains__(self, name: object) -> bool:
        return name in self.registered

    def __iter__(self) -> Iterator[str]:
        return iter(self.registered)

    def __len__(self) -> int:
        return len(self.registered)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def copy(self) -> dict[str, Any]:
        if not torch.compiler.is_dynamo_compiling():
            for fsdp_param in self.params.values():
                fsdp_param.before_listing()
        return dict(self.registered)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()


@_torch_private.hide_from_compiler
def show_all(fsdp_params: Sequence[FSDPParam], shown: bool) -> None:
    for fsdp_param in fsdp_params:
        for reference, name, _, _ in fsdp_param.places:
            if (module := reference()) is not None:
                _show(module, name, fsdp_param) if shown else _hide(module, name)


def _show(module: nn.Module, name: str, fsdp_param: FSDPParam) -> None:
    shown = vars(module)[_torch_private.PARAMETERS]
    if not isinstance(shown, UnshardedAttributes):
        shown = vars(module)[_torch_private.PARAMETERS] = UnshardedAttributes(shown)
    shown.params[name] = fsdp_param


def _hide(module: nn.Module, name: str) -> None:
    shown = vars(module)[_torch_private.PARAMETERS]
    if not isinstance(shown, UnshardedAttributes):
        return
    shown.params.pop(name, None)
    if shown.params:
        return
    # It stays through the forward that follows a replacement, after which that may be undone.
    if shown.replaced and not shown.spared:
        shown.spared = True
    else:
        vars(module)[_torch_private.PARAMETERS] = shown.registered
