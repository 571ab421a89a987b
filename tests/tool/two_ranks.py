"""Run on two ranks: has stock PyTorch load FOLDER/ours in shards, then save them in other ways."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, init_device_mesh, zeros

folder = Path(sys.argv[1])
mesh = init_device_mesh("cpu", (2,))
state = {
    "rows": zeros(101, 30, device_mesh=mesh, placements=[Shard(0)]),
    "columns": zeros(60, 51, device_mesh=mesh, placements=[Shard(1)]),
    "whole": torch.zeros(3),
}
dcp.load(state, checkpoint_id=folder / "ours")
writer = dcp.HuggingFaceStorageWriter(str(folder / "shards"), save_distributed=True)
dcp.save(state, storage_writer=writer)
dcp.save(state | {"step": 5}, checkpoint_id=folder / "alone", use_collectives=False)
dcp.save({"step": dist.get_rank()}, checkpoint_id=folder / "disagree", use_collectives=False)
dist.barrier()
dist.destroy_process_group()
