"""Stands in for `torch.distributed.checkpoint.optimizer`."""

from typing import Any

import torch
from torch.distributed.checkpoint import optimizer as _torch_module
from torch.distributed.tensor import DTensor

from shardkit import _torch_private as private
from shardkit._stand_in import public_names
from shardkit.checkpoint._api import load


def load_sharded_optimizer_state_dict(
    model_state_dict: dict[str, Any],
    optimizer_key: str,
    storage_reader: Any,
    planner: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """`{optimizer_key: its saved state}`, with each parameter's state sharded as that parameter is.

    `options` are those of `load`.
    """
    metadata = storage_reader.read_metadata()
    wanted: dict[str, Any] = {}
    for key, stored in metadata.state_dict_metadata.items():
        path = metadata.planner_data[key]
        if path[0] != optimizer_key:
            continue
        wanted[key] = None
        if (size := getattr(stored, "size", None)) is not None:
            like = model_state_dict.get(path[2]) if len(path) > 2 else None
            dtype = stored.properties.dtype
            if isinstance(like, DTensor) and like.shape == size and path[-1] != "step":
                wanted[key] = torch.empty_like(like, dtype=dtype)
            else:
                wanted[key] = torch.empty(size, dtype=dtype)
    load(wanted, storage_reader, planner=planner, **options)
    return private.unflatten(wanted, metadata.planner_data)


__all__ = [*public_names(globals(), _torch_module)]
