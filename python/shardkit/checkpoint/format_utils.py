"""Stands in for `torch.distributed.checkpoint.format_utils`."""

import os

import torch
from torch.distributed.checkpoint import format_utils as _torch_module
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save as _torch_converter

from shardkit._stand_in import public_names
from shardkit.checkpoint._api import read
from shardkit.checkpoint._dcp import PathLike, has_file


def dcp_to_torch_save(dcp_checkpoint_dir: PathLike, torch_save_path: PathLike) -> None:
    """PyTorch's, which also opens shardkit's format. Unlike `convert`, it holds all in memory."""
    if has_file(os.fsencode(dcp_checkpoint_dir), ".metadata"):
        _torch_converter(dcp_checkpoint_dir, torch_save_path)
    else:
        torch.save(read(dcp_checkpoint_dir), torch_save_path)


__all__ = [*public_names(globals(), _torch_module)]
