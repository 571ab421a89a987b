"""A shard is an ordinary tensor: what a program holds of it stays live, and it stays private."""

import copy
import os
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from ranks import device_type, on_ranks
from torch import nn
from twins import Net, Twins, batch, loss_of, shard_blocks, whole

import shardkit.checkpoint as dcp
import shardkit.optim
from shardkit.fsdp import MixedPrecisionPolicy


def twins_from_meta():
    twins = Twins()
    with torch.device("meta"):
        twins.sharded = shard_blocks(Net())
    twins.sharded.to_empty(device=device_type()).load_state_dict(twins.plain.state_dict())
    return twins


@on_ranks(3)
def test_views_from_before_the_first_forward_follow_training():
    twins = twins_from_meta()
    state = twins.sharded.state_dict()
    array = twins.sharded.blocks[0].up.weight.detach().to_local().numpy()
    twins.train()
    torch.testing.assert_close({k: whole(v) for k, v in state.items()}, twins.plain.state_dict())
    rows = twins.plain.blocks[0].up.weight.chunk(3)[dist.get_rank()]
    torch.testing.assert_close(torch.from_numpy(array), rows)


@pytest.mark.parametrize("kept", [False, True])
@on_ranks(3)
def test_a_load_into_a_held_state_dict_reaches_the_next_forward(kept, tmp_path):
    twins = twins_from_meta()
    twins.sharded.set_reshard_after_backward(not kept)
    held = twins.sharded.state_dict()
    dcp.save(held, checkpoint_id=tmp_path)
    first = copy.deepcopy(twins.plain.state_dict())
    twins.train(2)
    twins.backward(5)
    dcp.load(held, checkpoint_id=tmp_path)
    twins.plain.load_state_dict(first)
    twins.train()


@pytest.mark.parametrize("how", ["share_memory_", "pickle", "one buffer"])
@on_ranks(3)
def test_shards_may_be_given_other_memory(how):
    twins = Twins()
    twins.train(1)
    shards = [p._local_tensor for p in twins.sharded.parameters()]
    flat = torch.cat([shard.flatten() for shard in shards])
    for shard, part in zip(shards, flat.split([s.numel() for s in shards]), strict=True):
        if how == "share_memory_":
            shard.share_memory_()
        elif how == "pickle":
            ForkingPickler.dumps(shard.detach())
        else:
            shard.data = part.view_as(shard)
    twins.train()
    if how == "one buffer":
        assert torch.equal(flat, torch.cat([shard.flatten() for shard in shards]))


@on_ranks(2)
def test_a_forked_child_writes_to_its_own_copy():
    twins = Twins()
    twins.train(1)
    loss = twins.sharded_loss(0)
    if not (child := os.fork()):
        for tensor in (
            *(p._local_tensor for p in twins.sharded.parameters()),
            twins.sharded.head.weight,
        ):
            tensor.data.zero_()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()
    loss.backward()
    twins.plain_backward(0)
    twins.assert_same()


@pytest.mark.parametrize("value", ["a shard", "a whole", "another dtype"])
@on_ranks(3)
def test_assigning_to_data(value):
    twins = Twins()
    twins.train(1)
    for model in (twins.plain, twins.sharded):
        model.zero_grad()
        for param in model.parameters():
            before = param.data
            halved = whole(before) / 2 if value == "a whole" else before / 2
            param.data = halved.double() if value == "another dtype" else halved
            assert torch.equal(whole(before), 2 * whole(param).to(before.dtype))
    if value == "another dtype":
        twins.loss = lambda model, rank, step: loss_of(model(batch(rank, step).double()))
    twins.train()
    with pytest.raises(ValueError, match=r"\.data of a sharded parameter of \[2\]"):
        twins.sharded.head.bias.data = torch.zeros(5)


@on_ranks(3)
def test_writes_to_some_rows_reach_their_ranks():
    twins = Twins()
    for model in (twins.plain, twins.sharded):
        up = model.blocks[0].up
        with torch.no_grad():
            up.weight[-1].fill_(0)
            up.weight.data[2:9].t().mul_(2)
            up.bias[3] = 5
            up.bias.chunk(2)[1].add_(1)
            model.kept = model.head.weight.data[1]
            model.kept.zero_()
    twins.train()


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Conv2d(3, 5, 3, padding=1), nn.Conv2d(5, 2, 1)])
        self.turned = nn.Parameter(torch.rand(7, 4).t())
        self.layouts = []
        for block in self.blocks:
            block.register_forward_pre_hook(lambda m, _: self.layouts.append(m.weight.stride()))

    def forward(self, x, rank, step):
        self.layouts.append(self.turned.stride())
        x = (x @ self.turned.t()).view(-1, 1, 2, 2).expand(-1, 3, 2, 2)
        return self.blocks[1](self.blocks[0](x))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, shardkit.optim.AdamW])
@on_ranks(3)
def test_a_weight_keeps_its_memory_format(when, optimizer, tmp_path):
    def convert(model):
        return model.to(memory_format=torch.channels_last)

    twins = Twins(lambda: convert(Convolutions()) if when == "before" else Convolutions())
    if when == "after":
        convert(twins.plain), convert(twins.sharded)
    twins.tolerance = 1e-4
    twins.train(
        theirs=lambda m: torch.optim.AdamW(m.parameters(), eps=1e-3),
        ours=lambda m: optimizer(m.parameters(), eps=1e-3, fused=True),
    )
    assert twins.sharded.layouts[-3:] == twins.plain.layouts[-3:]
    assert twins.sharded.blocks[0].weight.is_contiguous(memory_format=torch.channels_last)
    dcp.save(twins.sharded.state_dict(), checkpoint_id=tmp_path)
    torch.testing.assert_close(dcp.read(tmp_path), twins.plain.state_dict(), atol=1e-4, rtol=0)


@on_ranks(2)
def test_a_cast_weight_follows_every_step():
    twins = Twins(mp_policy=MixedPrecisionPolicy(torch.float64))
    twins.train()
