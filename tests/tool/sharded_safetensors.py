"""Run on four ranks: has stock PyTorch save FOLDER/state.pt as sharded safetensors."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

folder = Path(sys.argv[1])
state = torch.load(folder / "state.pt")
line = init_device_mesh("cpu", (4,))
square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def save(name, keys, mesh, placements, **options):
    shards = {key: distribute_tensor(state[key], mesh, placements) for key in keys}
    writer = dcp.HuggingFaceStorageWriter(str(folder / name), **options)
    dcp.save(shards, storage_writer=writer)


two_files = {"save_distributed": True, "fqn_to_index_mapping": {"a": 1, "b": 2, "odd": 1}}
save("even", ["a", "b"], line, [Shard(0)], save_distributed=True)
save("odd", ["a", "odd"], line, [Shard(0)], save_distributed=True)
save("few_rows", ["a", "few"], line, [Shard(0)], save_distributed=True)
save("series", ["odd", "b"], line, [Shard(0)], **two_files)
save("hybrid", ["odd", "a", "b"], square, [Replicate(), Shard(0)], save_distributed=True)
save("stages", "ab"[dist.get_rank() // 2], square["inner"], [Shard(0)], **two_files)
# Without save_distributed, all ranks that have something to write use one file name.
save("indexed", ["a"], line, [Replicate()])
save("overwritten", ["a"], line, [Shard(0)])
dist.barrier()
dist.destroy_process_group()
