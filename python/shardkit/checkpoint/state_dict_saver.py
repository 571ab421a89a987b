"""Stands in for `torch.distributed.checkpoint.state_dict_saver`."""

from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_saver as _torch_module
from torch.distributed.checkpoint.metadata import Metadata

from shardkit._stand_in import public_names
from shardkit.checkpoint._api import async_save as async_save
from shardkit.checkpoint._api import save as save


def save_state_dict(
    state_dict: Any,
    storage_writer: Any,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
    **options: Any,
) -> Metadata:
    """PyTorch's older name for `save`, whose `options` it takes. Rank 0 always coordinates."""
    return save(
        state_dict,
        storage_writer,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
        **options,
    )


__all__ = [*public_names(globals(), _torch_module)]
