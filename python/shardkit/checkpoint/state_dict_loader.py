"""Stands in for `torch.distributed.checkpoint.state_dict_loader`."""

from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader as _torch_module

from shardkit._stand_in import public_names
from shardkit.checkpoint._api import load as load


def load_state_dict(
    state_dict: Any,
    storage_reader: Any,
    process_group: dist.ProcessGroup | None = None,
    coordinator_rank: int = 0,
    no_dist: bool = False,
    planner: Any = None,
    **options: Any,
) -> None:
    """PyTorch's older name for `load`, whose `options` it takes. Rank 0 always coordinates."""
    load(
        state_dict,
        storage_reader,
        planner=planner,
        process_group=process_group,
        no_dist=no_dist,
        **options,
    )


__all__ = [*public_names(globals(), _torch_module)]
