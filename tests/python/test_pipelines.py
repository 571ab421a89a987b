"""PyTorch's pipeline schedules over sharded stages, against one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from twins import WIDTH, Block, sgd, whole

from shardkit.fsdp import fully_shard, summary

MICROBATCHES = 4


@functools.cache
def mesh_2d():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))


def make_stages(count):
    torch.manual_seed(0)
    stages = [nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH)) for _ in range(count)]
    for stage in stages:
        stage[1].down.bias = stage[0].down.bias
    return stages


def data(replica, step):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return torch.randn(2, 2 * MICROBATCHES, WIDTH, generator=generator)


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize(
    ("name", "each"),
    [
        ("GPipe", 1),
        ("1F1B", 1),
        ("Interleaved1F1B", 2),
        ("InterleavedZeroBubble", 2),
        ("ZBVZeroBubble", 2),
    ],
)
@on_ranks(4)
def test_a_pipeline_equals_one_process_with_one_reduction_a_step(name, each, reshard):
    mesh = mesh_2d()
    position, count = mesh["pp"].get_local_rank(), 2 * each
    plain = nn.Sequential(*make_stages(count))
    owners = (0, 1, 1, 0) if name.startswith("ZBV") else (0, 1) * each
    mine = nn.ModuleDict(
        {str(i): m for i, m in enumerate(make_stages(count)) if owners[i] == position}
    )
    for stage in mine.values():
        for module in (*stage[:2], stage):
            fully_shard(module, mesh=mesh["dp"], reshard_after_forward=reshard)
    stages = [
        pipelining.PipelineStage(
            m, int(i), count, torch.device("cpu"), group=mesh["pp"].get_group()
        )
        for i, m in mine.items()
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if each > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss
    )

    optimizers = sgd(plain), sgd(mine)
    for step in range(3):
        summary(mine, reset=True)
        for optimizer in optimizers:
            optimizer.zero_grad()
        for x, target in (data(replica, step) for replica in range(2)):
            (nn.functional.mse_loss(plain(x), target) / 2).backward()
        x, target = data(mesh["dp"].get_local_rank(), step)
        schedule.step(*[x][position:], target=target if owners[-1] == position else None)
        for optimizer in optimizers:
            optimizer.step()
        assert {unit.reductions for unit in summary(mine)} == {1}
    for key, param in mine.named_parameters():
        torch.testing.assert_close(whole(param), plain.get_parameter(key))
    dist.barrier()
