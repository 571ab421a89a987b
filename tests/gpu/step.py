"""step.py DEVICE: one rank of `make bench-gpu`, which times a Llama-shaped model beside FSDP2.

It trains in bf16 with float32 reduction, clipping and fused AdamW.
"""

import argparse
import gc
import math
import statistics
import time

import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from join import join_ranks
from torch.distributed.device_mesh import init_device_mesh

import shardkit.fsdp
import shardkit.optim

import llama  # isort: skip (join has put it on the path)

CONTENDERS = {
    "FSDP2": (torch_fsdp.fully_shard, torch.nn.utils.clip_grad_norm_, torch.optim.AdamW),
    "shardkit": (shardkit.fsdp.fully_shard, shardkit.optim.clip_grad_norm_, shardkit.optim.AdamW),
}


def measure(name, mesh, options):
    """Returns the last loss. One contender at a time fits beside another rank on one GPU."""
    fully_shard, clip, adamw = CONTENDERS[name]
    torch.manual_seed(0)
    with torch.device(options.device):
        model = llama.Llama(options.layers, options.width, options.vocabulary, heads=16)
        tokens = torch.randint(options.vocabulary, (mesh.size(), 1, options.tokens + 1))
    policy = torch_fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    llama.shard(model, fully_shard, mesh=mesh, mp_policy=policy)
    optimizer = adamw(model.parameters(), lr=1e-5, fused=True)
    issued, finished = [], []
    for step in range(2 + options.rounds):
        if step == 2:
            torch.accelerator.reset_peak_memory_stats()
        dist.all_reduce(torch.zeros(1))
        start = time.perf_counter()
        optimizer.zero_grad()
        (loss := model(tokens[dist.get_rank()])).backward()
        clip(model.parameters(), 1.0)
        optimizer.step()
        issued.append(time.perf_counter() - start)
        torch.accelerator.synchronize()
        finished.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        step, host = (1000 * statistics.median(times[2:]) for times in (finished, issued))
        peak = torch.accelerator.max_memory_allocated() / 2**20
        print(f"{name}: a step in {step:.0f} ms, issued in {host:.0f} ms, peak {peak:.0f} MiB")
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "checking"])
    sizes = {"layers": 16, "width": 2048, "vocabulary": 32000, "tokens": 2048, "rounds": 5}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    join_ranks(options.device)
    mesh = init_device_mesh(options.device, (dist.get_world_size(),))
    losses = []
    for name in CONTENDERS:
        losses.append(measure(name, mesh, options))
        gc.collect()
    dist.destroy_process_group()
    if not math.isclose(*losses, rel_tol=1e-2):
        raise SystemExit(f"the losses differ: {losses}")


if __name__ == "__main__":
    main()
