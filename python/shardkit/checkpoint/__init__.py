"""Checkpoints that are atomic, verified and resharded on load, with DCP's calling convention.

What needs no change, such as a planner or a submodule of them, is PyTorch's own.
"""

# mypy: disable-error-code="assignment, no-redef"

import torch.distributed.checkpoint as _torch_checkpoint
from torch.distributed.checkpoint.stateful import Stateful

from shardkit._stand_in import public_names, share_submodules
from shardkit.checkpoint import state_dict
from shardkit.checkpoint._api import LoadResult, async_save, load, read, save
from shardkit.checkpoint._convert import ConvertResult, convert
from shardkit.checkpoint._manager import Manager
from shardkit.checkpoint._pretrained_load import load_pretrained
from shardkit.checkpoint._pretrained_save import save_pretrained
from shardkit.checkpoint._reader import FileSystemReader, StorageReader
from shardkit.checkpoint._values import PerRank
from shardkit.checkpoint.optimizer import load_sharded_optimizer_state_dict
from shardkit.checkpoint.state_dict_loader import load_state_dict
from shardkit.checkpoint.state_dict_saver import save_state_dict

share_submodules(__name__, _torch_checkpoint)
__all__ = [
    "ConvertResult",
    "LoadResult",
    "Manager",
    "PerRank",
    "Stateful",
    "async_save",
    "convert",
    "load",
    "load_pretrained",
    "read",
    "save",
    "save_pretrained",
    "state_dict",
    "stateful",
]
__all__ += [name for name in public_names(globals(), _torch_checkpoint) if name not in __all__]
