"""Stands in for `torch.distributed.checkpoint.filesystem`."""

from torch.distributed.checkpoint import filesystem as _torch_module

from shardkit._stand_in import public_names
from shardkit.checkpoint._reader import FileSystemReader as FileSystemReader

__all__ = [*public_names(globals(), _torch_module)]
