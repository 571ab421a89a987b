"""Warns of buffers that were built on the meta device and that no checkpoint will fill."""

import warnings
import weakref
from dataclasses import dataclass

import torch
from torch import nn

from .. import _torch_private


@dataclass
class _Watched:
    module: weakref.ref[nn.Module]
    name: str
    path: str
    garbage: torch.Tensor | None = None  #: What to_empty left in it.
    identity: tuple[int, int] = (0, 0)


def _identity(buffer: torch.Tensor) -> tuple[int, int]:
    return id(buffer), _torch_private.version_of(buffer)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten().contiguous().view(torch.uint8)


class UnsetBuffers:
    def __init__(self) -> None:
        self.watched: list[_Watched] = []

    def watch(self, module: nn.Module, prefix: str) -> None:
        for name in sorted(_torch_private.non_persistent_buffers(module)):
            buffer = _torch_private.buffers_of(module).get(name)
            if buffer is not None and buffer.is_meta:
                self.watched.append(_Watched(weakref.ref(module), name, prefix + name))

    def unset(self) -> list[_Watched]:
        def is_unset(watched: _Watched) -> bool:
            buffer = getattr(watched.module(), watched.name, None)
            if buffer is None or buffer.is_meta:
                return buffer is not None
            # An edit through `.data` is not counted, so the bytes are compared too.
            return (
                watched.garbage is not None
                and _identity(buffer) == watched.identity
                and torch.equal(_bytes_of(buffer), watched.garbage)
            )

        return [watched for watched in self.watched if is_unset(watched)]

    def follow_conversion(self, unset: list[_Watched]) -> None:
        """After ``to_empty`` or ``to``, given what was unset before it."""
        self.watched = unset
        for watched in unset:
            buffer = getattr(watched.module(), watched.name)
            if not buffer.is_meta:
                watched.garbage, watched.identity = _bytes_of(buffer).clone(), _identity(buffer)

    def warn(self) -> None:
        names = [f"{w.path!r} of {type(w.module()).__name__}" for w in self.unset()]
        self.watched = []
        if names:
            warnings.warn(
                f"shardkit: the non-persistent buffer {', '.join(names)} was built on the meta "
                "device and has not been set since. No checkpoint holds it, so initialise it "
                "after to_empty()",
                stacklevel=2,
            )
