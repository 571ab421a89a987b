"""Checkpoints that are atomic, verified and resharded on load, with DCP's calling convention."""

from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from shardkit.checkpoint import state_dict, stateful
from shardkit.checkpoint._api import async_save, load, read, save
from shardkit.checkpoint._convert import ConvertResult, convert
from shardkit.checkpoint._manager import Manager
from shardkit.checkpoint._reader import StorageReader
from shardkit.checkpoint._values import PerRank
from shardkit.checkpoint.stateful import Stateful

__all__ = [
    "ConvertResult",
    "FileSystemReader",
    "FileSystemWriter",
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
    "stateful",
]
