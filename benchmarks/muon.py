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

WIDTH, HIDDEN, ROUNDS = 416, 1144, 15
#: A contender sits out once it has taken this long. Some CPUs multiply bfloat16 very slowly.
SECONDS = 25
#: Five Llama-shaped blocks.
SHAPES = 5 * (4 * [(WIDTH, WIDTH)] + 2 * [(HIDDEN, WIDTH)] + [(WIDTH, HIDDEN)])
TARGETS = {"shm": 1.15, "c10d": 1.3}


def make(kind, place) -> torch.optim.Optimizer:
    torch.manual_seed(0)
    params = [torch.nn.Parameter(place(torch.zeros(shape))) for shape in SHAPES]
    for param in params:
        param.grad = place(torch.randn(param.shape))
    return kind(params)


def check_weights(ours: torch.optim.Optimizer, plain: torch.optim.Optimizer) -> None:
    pairs = zip(ours.param_groups[0]["params"], plain.param_groups[0]["params"], strict=True)
    error = max((a.full_tensor() - b).norm() / b.norm() for a, b in pairs)
    if error > 0.05:
        sys.exit(f"the weights differ from one process's by {error:.1%}")


def time_steps() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))

    def shard(tensor):
        return distribute_tensor(tensor, mesh, [Shard(0)])

    optimizers = {
        "PyTorch, one process": make(torch.optim.Muon, lambda tensor: tensor),
        "PyTorch on shards": make(torch.optim.Muon, shard),
        "shardkit, one process": make(shardkit.optim.Muon, lambda tensor: tensor),
        "shardkit on shards": make(shardkit.optim.Muon, shard),
    }
    seconds = {name: [] for name in optimizers}
    for step in range(ROUNDS):
        for name, optimizer in optimizers.items():
            if sum(seconds[name]) > SECONDS:
                continue
            dist.barrier()
            start = time.perf_counter()
            optimizer.step()
            seconds[name].append(over_ranks(time.perf_counter() - start, dist.ReduceOp.MAX))
        if step == 0:
            check_weights(optimizers["shardkit on shards"], optimizers["PyTorch, one process"])
    if dist.get_rank() == 0:
        transport = os.environ["SHARDKIT_TRANSPORT"]
        taken = {name: median(times) for name, times in seconds.items()}
        print(f"  {transport}: " + "; ".join(f"{n} {1e3 * t:.0f} ms" for n, t in taken.items()))
        for library in ("PyTorch", "shardkit"):
            ratio = taken["shardkit on shards"] / (taken[f"{library}, one process"] / 2)
            target = verdict(f"at most {TARGETS[transport]}x", ratio <= TARGETS[transport])
            print(f"  {ratio:.3f}x half of {library}'s step in one process  {target}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        time_steps()
    else:
        for name in TARGETS:
            launch.run_printing([sys.executable, __file__], 2, name)
