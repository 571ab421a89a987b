"""Shows whole weights as a module's attributes, while it lists its sharded parameters.

FSDP2 leaves some units unsharded between forward and backward, and programs compute with their
weights there. Optimizers, state dicts and clipping must still get the shards.
"""

from collections.abc import Iterator, MutableMapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .. import _torch_private

if TYPE_CHECKING:
    from ._face import Face


class ShownParameters(MutableMapping[str, Any]):
    """Stands in for ``module._parameters``. Only a look-up by name gives a whole."""

    def __init__(self, registered: dict[str, Any]) -> None:
        self.registered = registered
        self.faces: dict[str, Face] = {}
        #: By name, a whole that was replaced and its leaf. functional_call puts back what it read.
        self.replaced: dict[str, tuple[Any, Any]] = {}
        self.spared = False

    def __getitem__(self, name: str) -> Any:
        param, face = self.registered[name], self.faces.get(name)
        if face is None or param is not face.leaf:
            return param
        return face.whole if torch.compiler.is_dynamo_compiling() or face.is_shown() else param

    def __setitem__(self, name: str, value: Any) -> None:
        face = self.faces.get(name)
        if name in self.replaced and value is self.replaced[name][0]:
            value = self.replaced.pop(name)[1]
        elif face is not None and value is face.whole:
            value = face.leaf
        elif face is not None and value is not face.leaf:
            self.replaced[name] = face.whole, face.leaf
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
            for face in self.faces.values():
                face.before_listing()
        return dict(self.registered)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()


def show(module: nn.Module, name: str, face: "Face") -> None:
    shown = vars(module)[_torch_private.PARAMETERS]
    if not isinstance(shown, ShownParameters):
        shown = vars(module)[_torch_private.PARAMETERS] = ShownParameters(shown)
    shown.faces[name] = face


def hide(module: nn.Module, name: str) -> None:
    shown = vars(module)[_torch_private.PARAMETERS]
    if not isinstance(shown, ShownParameters):
        return
    shown.faces.pop(name, None)
    if shown.faces:
        return
    # It stays through the forward that follows a replacement, after which that may be undone.
    if shown.replaced and not shown.spared:
        shown.spared = True
    else:
        vars(module)[_torch_private.PARAMETERS] = shown.registered
