"""Plain Python values as the engine's tree holds them, and back."""

import copy
import io
import pickle
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from shardkit._C import Error, Tagged

T = TypeVar("T")

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

COUNTER = "collections.Counter"
DEQUE = "collections.deque"
PICKLE = "python.pickle"


@dataclass
class PerRank(Generic[T]):
    """Marks state that differs by rank, such as a generator's: each rank gets back its own.

    On another number of ranks a load warns; ranks that saved get their values, and new ones keep
    theirs.
    """

    value: T


# The keys and positions from the root of a state down to an entry.
Path = tuple[Any, ...]


def quoted(path: Path) -> str:
    return '"' + ".".join(map(str, path)) + '"'


def copy_tree(value: Any, change: Callable[[torch.Tensor], Any] = lambda tensor: tensor) -> Any:
    """New containers, with what `change` makes of each tensor. Other objects are shared."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        copied = {} if type(value) is dict else copy.copy(value)
        for key, item in value.items():
            copied[key] = copy_tree(item, change)
        return copied
    if type(value) in (list, tuple):
        return type(value)(copy_tree(item, change) for item in value)
    return copy.copy(value) if isinstance(value, (set, deque, bytearray)) else value


def encode(value: object) -> Tagged | None:
    """The node for a value of a known type that holds no other values."""
    if type(value) is torch.Size:
        return Tagged("torch.Size", tuple(value))
    if isinstance(value, torch.dtype):
        return Tagged("torch.dtype", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return Tagged("torch.device", str(value))
    if type(value) is bytearray:
        return Tagged("bytearray", bytes(value))
    if type(value) is io.BytesIO:
        return Tagged("io.BytesIO", value.getvalue())
    numpy = sys.modules.get("numpy")
    dtype: Any = getattr(value, "dtype", None)
    if numpy is None or not isinstance(dtype, numpy.dtype) or dtype.kind not in "biufcSUMm":
        return None
    array: Any = value
    if type(value) is numpy.ndarray:
        return Tagged("numpy.ndarray", (dtype.str, array.shape, array.tobytes()))
    if isinstance(value, numpy.generic):
        return Tagged("numpy.generic", (dtype.str, array.tobytes()))
    return None


def _numpy_array(dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
    import numpy

    if numpy.dtype(dtype).hasobject:
        raise ValueError("an array of objects is not data")
    if not data:
        return numpy.zeros(shape, dtype)
    return numpy.frombuffer(data, dtype).reshape(shape).copy()


def _torch_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this torch has no dtype {name}")
    return dtype


_DECODERS: dict[str, Callable[[Any], object]] = {
    "torch.Size": torch.Size,
    "torch.dtype": _torch_dtype,
    "torch.device": torch.device,
    "bytearray": bytearray,
    "io.BytesIO": io.BytesIO,
    "numpy.ndarray": lambda inner: _numpy_array(*inner),
    "numpy.generic": lambda inner: _numpy_array(inner[0], (), inner[1])[()],
}


def decode(node: Tagged, path: Path, allow_pickle: bool) -> object:
    if node.tag == PICKLE:
        if not allow_pickle:
            raise Error(
                f"{quoted(path)} is a pickled object, and unpickling can run any code; "
                "pass allow_pickle=True if you trust the checkpoint"
            )
        return pickle.loads(node.inner)
    if node.tag in ("unknown class", "unsupported"):
        raise Error(f"{quoted(path)} cannot be read without running a pickle: {node.inner}")
    if node.tag not in _DECODERS:
        raise Error(
            f"{quoted(path)} is a {node.tag!r}, which this release of shardkit does not know"
        )
    return _DECODERS[node.tag](node.inner)
