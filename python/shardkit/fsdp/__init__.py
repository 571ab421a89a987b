"""Stands in for ``torch.distributed.fsdp``. Policies and configurations are torch's own classes."""

# mypy: disable-error-code="assignment, no-redef"

import torch.distributed.fsdp as _torch_fsdp
from torch.distributed.fsdp import *  # noqa: F403

from .._stand_in import public_names, share_submodules
from ._fully_shard import fully_shard
from ._module import FSDPModule, UnshardHandle, register_fsdp_forward_method, share_comm_ctx
from ._state import Compression
from ._summary import Summary, UnitSummary, summary
from .fully_sharded_data_parallel import FullyShardedDataParallel

share_submodules(__name__, _torch_fsdp)
__all__ = [
    *public_names(globals(), _torch_fsdp),
    "Compression",
    "Summary",
    "UnitSummary",
    "summary",
]
