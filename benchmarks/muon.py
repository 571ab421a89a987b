"""Times Muon's step on two ranks, beside PyTorch's on the same shards and on whole matrices."""

import os
import sys
import time
from statistics import median

import launch
import torch
import torch.distributed as dist
from step import over_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from training import verdict

import shardkit.optim

WIDTH, HIDDEN, ROUNDS = 416, 1144, 3
#: Five Llama-shaped blocks.
SHAPES = 5 * (4 * [(WIDTH, WIDTH)] + 2 * [(HIDDEN, WIDTH)] + [(WIDTH, HIDDEN)])
TARGETS = {"shm": 1.15, "c10d": 1.3}


def make(kind, place) -> torch.optim.Optimizer:
    torch.manual_seed(0)
    params = [torch.nn.Parameter(place(torch.zeros(shape))) for shape in SHAPES]
    for param in params:
        param.grad = place(torch.randn(param.shape))
    return kind(params)


def time_steps() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))

    def shard(tensor):
        return distribute_tensor(tensor, mesh, [Shard(0)])

    optimizers = {
        "one process": make(torch.optim.Muon, lambda tensor: tensor),
        "shardkit": make(shardkit.optim.Muon, shard),
        "PyTorch": make(torch.optim.Muon, shard),
    }
    seconds = {name: [] for name in optimizers}
    for _ in range(1 + ROUNDS):
        for name, optimizer in optimizers.items():
            dist.barrier()
            start = time.perf_counter()
            optimizer.step()
            seconds[name].append(over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX))
    plain, ours, _ = (o.param_groups[0]["params"] for o in optimizers.values())
    error = max((a.full_tensor() - b).norm() / b.norm() for a, b in zip(ours, plain, strict=True))
    if error > 0.05:
        sys.exit(f"the weights differ from one process's by {error:.1%}")
    limit, transport = median(seconds["one process"][1:]) / 2, os.environ["SHARDKIT_TRANSPORT"]
    if dist.get_rank() == 0:
        print(
            f"  {transport}: the limit is {1e3 * limit:.0f} ms, and weights differ by {error:.1%}"
        )
        ours, theirs = (median(seconds[name][1:]) / limit for name in ("shardkit", "PyTorch"))
        target = verdict(f"at most {TARGETS[transport]}x", ours <= TARGETS[transport])
        print(f"  shardkit {ours:.3f}x, PyTorch on shards {theirs:.2f}x  {target}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        time_steps()
    else:
        for name in TARGETS:
            launch.run_printing([sys.executable, __file__], 2, name)
