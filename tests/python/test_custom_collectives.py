"""The program's own all-gather, reduce-scatter and hooks, in place of the engine's."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from ranks import on_default, on_ranks
from saved_states import assert_same, mesh_of
from shardkit.fsdp.wrap import ModuleWrapPolicy
from torch import nn
from torch.distributed.algorithms._comm_hooks import default_hooks
from twins import Block, Net, Twins, shard_blocks

import shardkit
from shardkit.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard


class Counted:
    def __init__(self, collective):
        self.collective, self.calls, self.allocated = collective, 0, []

    def allocate(self, size, *, dtype, device):
        self.allocated.append(torch.empty(size, dtype=dtype, device=device))
        return self.allocated[-1]

    def __call__(self, output_tensor, input_tensor, group, **options):
        assert any(output_tensor is tensor for tensor in self.allocated)
        self.calls += 1
        return self.collective(output_tensor, input_tensor, group=group, **options)


def skip_on_one_rank(net, x, rank, step):
    for block in net.blocks:
        x = x if (rank, step) == (1, 1) and block is net.blocks[1] else block(x)
    return x


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4)
def test_custom_collectives_move_all_of_a_units_data(shape):
    twins = Twins(lambda: Net(skip_on_one_rank), mesh=mesh_of(*shape))
    gather, scatter = Counted(dist.all_gather_into_tensor), Counted(dist.reduce_scatter_tensor)
    twins.sharded.blocks[1].set_custom_all_gather(gather)
    twins.sharded.blocks[1].set_custom_reduce_scatter(scatter)
    twins.train()
    assert (gather.calls, scatter.calls) == (6, 3)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4)
def test_an_all_reduce_hook_sees_and_changes_what_it_does_under_fsdp2(shape):
    results = []
    for shard in (torch_fsdp.fully_shard, fully_shard):
        twins, seen = Twins(shard=lambda m, s=shard: shard_blocks(m, s, mesh=mesh_of(*shape))), []

        def hook(flat, seen=seen):
            seen.append(flat.clone())
            flat.clamp_(-0.05, 0.05)

        for block in twins.sharded.blocks:
            block.set_all_reduce_hook(hook)
        for step, last in enumerate((False, True)):
            twins.sharded.set_requires_all_reduce(last)
            twins.sharded_loss(step).backward()
        results.append((seen, [p.grad for p in twins.sharded.parameters()]))
    assert_same(*results, 1e-5)


@pytest.mark.parametrize(
    ("strategy", "hook"),
    [
        (ShardingStrategy.FULL_SHARD, default_hooks.reduce_scatter_hook),
        (ShardingStrategy.NO_SHARD, default_hooks.allreduce_hook),
    ],
)
@on_ranks(3)
def test_fsdp1s_hooks_do_the_averaging(strategy, hook):
    calls = []

    def shard(model):
        wrapper = FullyShardedDataParallel(
            model, sharding_strategy=strategy, auto_wrap_policy=ModuleWrapPolicy([Block])
        )
        state = default_hooks.DefaultState(dist.group.WORLD)
        wrapper.register_comm_hook(state, lambda *args: calls.append(hook(*args)))
        with pytest.raises(ValueError, match="a hook already"):
            wrapper.register_comm_hook(state, hook)
        return wrapper

    Twins(shard=shard).train(steps=2)
    assert len(calls) == 2 * 4


@on_default(2)
def test_a_hook_that_raises_fails_that_backward_alone():
    model = fully_shard(nn.Linear(3, 3))
    model.set_all_reduce_hook(lambda flat: 1 / 0)
    with pytest.raises((shardkit.Error, RuntimeError), match="division by zero"):
        model(torch.ones(3)).sum().backward()
    model.set_all_reduce_hook(lambda flat: None)
    model(torch.ones(3)).sum().backward()
    assert_same(model.weight.grad, torch.ones(3, 3))
