"""Tensor subclasses, such as torchao's quantised ones, as the plain tensors inside them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from . import _torch_private


def gathers_itself(tensor: torch.Tensor) -> bool:
    return hasattr(_torch_private.local_of(tensor), "fsdp_pre_all_gather")


def inner_tensors(tensor: Any) -> dict[str, torch.Tensor]:
    """By name. It is empty for a tensor that does not say what it is made of."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {}
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def rebuilt(tensor: Any, inner: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Like `tensor`, but made of others."""
    _, context = tensor.__tensor_flatten__()
    made: torch.Tensor = type(tensor).__tensor_unflatten__(
        dict(inner), context, tensor.shape, tensor.stride()
    )
    return made


def blank_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`empty_like` may leave some inner tensors where they are."""
    blank = torch.empty_like(tensor, device=device)
    inner = inner_tensors(blank).items()
    return rebuilt(blank, {name: torch.empty_like(each, device=device) for name, each in inner})


def marks_of(tensor: torch.Tensor) -> dict[str, Any]:
    """The attributes that users have put on it, such as `no_weight_decay`, without its own."""
    is_wrapper = gathers_itself(tensor) or hasattr(tensor, "__tensor_flatten__")
    own = vars(tensor.detach()) if is_wrapper and not isinstance(tensor, DTensor) else {}
    return {name: value for name, value in vars(tensor).items() if name not in own}


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """`clone` may quantise the values again."""
    inner = inner_tensors(tensor)
    if not inner:
        return tensor.clone()
    return rebuilt(tensor, {name: exact_copy(each) for name, each in inner.items()})


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor inside one that only wraps its values, as a float8 training weight does.
    Any other is returned."""
    if _torch_private.is_ordinary_tensor(tensor):
        return tensor
    tensor = _torch_private.awaited(tensor)
    parts = [each for each in inner_tensors(tensor).values() if each.ndim > 0]
    wraps = len(parts) == 1 and (parts[0].shape, parts[0].dtype) == (tensor.shape, tensor.dtype)
    return unwrapped(parts[0]) if wraps else tensor


def chunk_of(full: torch.Tensor, dim: int, parts: int, index: int) -> torch.Tensor:
    """A shard, by the one operator for this that FSDP2 asks of a subclass."""
    chunks = full.chunk(parts, dim)
    found = [chunk.shape for chunk in chunks]
    if found != [chunk.shape for chunk in torch.empty(full.shape, device="meta").chunk(parts, dim)]:
        raise ValueError(f"a {type(full).__name__} of {list(full.shape)} cannot be cut in {parts}")
    return chunks[index] if index < len(chunks) else full.narrow(dim, 0, 0)
