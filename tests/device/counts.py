"""Counts what a steady step costs on the checking device, beside FSDP2 and the plain model.

Run it as: shardkit run -n 4 python tests/device/counts.py
"""

import gc
from typing import NamedTuple

import checking_device
import llama
import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from torch.distributed.device_mesh import init_device_mesh

import shardkit.fsdp
import shardkit.optim

COPIES = ("copy_", "_foreach_copy_", "_chunk_cat", "split_with_sizes_copy", "cat")
#: The model's layers and width, whether the mesh is hybrid, and whether shards are offloaded.
CASES = {
    "large blocks": (5, 608, False, False),
    "small blocks": (24, 96, False, False),
    "hybrid": (5, 608, True, False),
    "offload": (5, 608, False, True),
}


class Cost(NamedTuple):
    """Of forward and backward, beyond the plain model's. The other two are of the whole step."""

    launches: int
    bytes_copied: int
    seconds: float
    host_waits: int
    peak_bytes: int


def steady_step(model, clip, adamw):
    optimizer = adamw(model.parameters(), fused=True)
    tokens = torch.arange(5, device=checking_device.NAME).unsqueeze(0)
    for _ in range(3):
        optimizer.zero_grad()
        checking_device.take_counts()
        model(tokens).backward()
        passes = checking_device.take_counts()
        clip(model.parameters(), 1.0)
        optimizer.step()
    step = checking_device.take_counts()
    return Cost(
        passes.launches.total(),
        sum(passes.bytes_written[name] for name in COPIES),
        passes.seconds,
        passes.host_waits + step.host_waits,
        max(passes.peak_bytes, step.peak_bytes),
    )


def costs_of(case):
    """shardkit's and FSDP2's, in bf16 with float32 reduction."""
    layers, width, hybrid, offload = CASES[case]
    ranks = dist.get_world_size()
    shape = {"mesh_shape": (2, ranks // 2), "mesh_dim_names": ("replicate", "shard")}
    options = {
        "mesh": init_device_mesh(
            checking_device.NAME, **shape if hybrid else {"mesh_shape": (ranks,)}
        ),
        "mp_policy": torch_fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": (torch_fsdp.CPUOffloadPolicy if offload else torch_fsdp.OffloadPolicy)(),
    }

    def measure(prepare, clip=lambda *_: None, adamw=torch.optim.AdamW):
        gc.collect()
        checking_device.take_counts()
        before = checking_device.take_counts().peak_bytes
        cost = steady_step(prepare(llama.Llama(layers, width, 1000)), clip, adamw)
        return cost._replace(peak_bytes=cost.peak_bytes - before)

    floor = measure(lambda model: model.to(checking_device.NAME, torch.bfloat16))
    ours = measure(
        lambda model: llama.shard(model, shardkit.fsdp.fully_shard, **options),
        shardkit.optim.clip_grad_norm_,
        shardkit.optim.AdamW,
    )
    theirs = measure(
        lambda model: llama.shard(model, torch_fsdp.fully_shard, **options),
        torch.nn.utils.clip_grad_norm_,
    )
    return [
        Cost(*(a - b for a, b in zip(cost[:3], floor, strict=False)), *cost[3:])
        for cost in (ours, theirs)
    ]


if __name__ == "__main__":
    checking_device.install()
    dist.init_process_group(checking_device.BACKEND)
    for name in CASES:
        for who, cost in zip(("shardkit", "FSDP2"), costs_of(name), strict=True):
            if dist.get_rank() == 0:
                print(f"{name}, {who}: {cost}")
    dist.destroy_process_group()
