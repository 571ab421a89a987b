"""Checkpoints that are atomic, verified and resharded on load, with DCP's calling convention."""

from torch.distributed.checkpoint.stateful import Stateful

from shardkit.checkpoint import state_dict
from shardkit.checkpoint._api import async_save, load, read, save
from shardkit.checkpoint._convert import ConvertResult, convert
from shardkit.checkpoint._manager import Manager
from shardkit.checkpoint._reader import StorageReader
from shardkit.checkpoint._values import PerRank

__all__ = [
    "ConvertResult",
    "Manager",
    "PerRank",
    "Stateful",
    "StorageReader",
    "async_save",
    "convert",
    "load",
    "read",
    "save",
    "state_dict",
]
