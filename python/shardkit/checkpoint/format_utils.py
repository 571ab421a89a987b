"""Stands in for `torch.distributed.checkpoint.format_utils`."""

from typing import Any

import torch
from torch.distributed.checkpoint import format_utils as _torch_module

from shardkit import _torch_private as private
from shardkit._stand_in import public_names
from shardkit.checkpoint._api import load
from shardkit.checkpoint._dcp import PathLike


def dcp_to_torch_save(dcp_checkpoint_dir: PathLike, torch_save_path: PathLike) -> None:
    """PyTorch's, which also opens shardkit's format. Unlike `convert`, it holds all in memory."""
    state: dict[str, Any] = {}
    load(
        state,
        checkpoint_id=dcp_checkpoint_dir,
        planner=private.planner_of_everything(),
        no_dist=True,
    )
    torch.save(state, torch_save_path)


__all__ = [*public_names(globals(), _torch_module)]
