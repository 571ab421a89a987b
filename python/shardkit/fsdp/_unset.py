"""Refuses to run on a parameter or buffer that was built on the meta device and never set."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from .. import _torch_private

#: `to_empty` leaves whatever the memory held. These bytes go over its first few elements, and if
#: they are still there at the first forward, nobody has set it, by any route.
_MARK = 0xA5
_MARKED_ELEMENTS = 4


def _head_of(tensor: torch.Tensor) -> torch.Tensor | None:
    local = _torch_private.local_of(tensor)
    if local.is_meta or local.numel() == 0 or not _torch_private.is_ordinary_tensor(local):
        return None
    return local.data.as_strided((min(local.numel(), _MARKED_ELEMENTS),), (1,)).view(torch.uint8)


@dataclass
class _Watched:
    module: weakref.ref[nn.Module]
    name: str
    path: str
    is_parameter: bool

    def tensor(self) -> torch.Tensor | None:
        if (module := self.module()) is None:
            return None
        members = _torch_private.parameters_of if self.is_parameter else _torch_private.buffers_of
        return members(module).get(self.name)

    def mark(self) -> None:
        if (tensor := self.tensor()) is not None and (head := _head_of(tensor)) is not None:
            head.fill_(_MARK)

    def is_unset(self) -> bool:
        tensor = self.tensor()
        if tensor is None or tensor.is_meta:
            return tensor is not None
        head = _head_of(tensor)
        return head is not None and bool(head.eq(_MARK).all())


_by_module: "weakref.WeakKeyDictionary[nn.Module, list[_Watched]]" = weakref.WeakKeyDictionary()


def watch_to_empty() -> None:
    """A unit hears of its own conversions, but not of one that begins at a module inside it."""
    to_empty = nn.Module.to_empty

    @functools.wraps(to_empty)
    def marking(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        watched = [each for member in module.modules() for each in _by_module.get(member, ())]
        on_meta = [each for each in watched if getattr(each.tensor(), "is_meta", False)]
        result = to_empty(module, *args, **kwargs)
        for each in on_meta:
            each.mark()
        return result

    nn.Module.to_empty = marking  # type: ignore[method-assign, assignment]


class UnsetTensors:
    def __init__(self, with_parameters: bool) -> None:
        self._with_parameters = with_parameters
        self.watched: dict[str, _Watched] = {}

    def watch(self, module: nn.Module, prefix: str) -> None:
        parameters = _torch_private.parameters_of(module) if self._with_parameters else {}
        for name, tensor in (*parameters.items(), *_torch_private.buffers_of(module).items()):
            if tensor is not None and tensor.is_meta:
                path = prefix + name
                self.watched[path] = _Watched(weakref.ref(module), name, path, name in parameters)
                _by_module.setdefault(module, []).append(self.watched[path])

    def forget_set(self) -> None:
        self.watched = {path: each for path, each in self.watched.items() if each.is_unset()}

    def mark(self) -> None:
        """After a conversion such as ``to_empty``, before which ``forget_set`` was called."""
        for watched in self.watched.values():
            watched.mark()

    def check(self, unit: str) -> None:
        self.forget_set()
        # The engine has an error of its own for a parameter that is still on the meta device.
        paths = [
            repr(path)
            for path, watched in self.watched.items()
            if not (watched.is_parameter and getattr(watched.tensor(), "is_meta", False))
        ]
        if paths:
            listed = ", ".join(paths[:5]) + (f" and {len(paths) - 5} more" if paths[5:] else "")
            raise RuntimeError(
                f"{listed} of unit {unit!r} was built on the meta device and has not been set "
                "since. Initialise or load it after to_empty(). No checkpoint holds a "
                "non-persistent buffer, so compute that one again, or zero it if it is a cache"
            )
