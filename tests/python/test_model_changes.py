"""Copying, editing and dropping a model after it has been sharded."""

import copy
import gc
import weakref

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel
from twins import Block, Net, Twins, batch, loss_of, shard_blocks, whole

from shardkit.fsdp import FullyShardedDataParallel as FSDP
from shardkit.fsdp import fully_shard, register_fsdp_forward_method
from shardkit.fsdp.wrap import ModuleWrapPolicy


def shared_mappings():
    with open("/proc/self/maps") as maps:
        return sum("memfd:shardkit" in line for line in maps)


@on_ranks(2)
def test_a_dropped_model_is_freed_at_once():
    Twins().train(1)
    gc.collect()
    gc.disable()
    try:
        before = shared_mappings()
        model = Net()
        model.register_buffer("scale", torch.ones(3))
        shard_blocks(model)
        register_fsdp_forward_method(model, "extra_repr")
        loss = loss_of(model(batch(0, 0)))
        loss.backward()
        everything = [*model.modules(), *model.parameters(), *model.buffers()]
        references = [weakref.ref(thing) for thing in everything]
        del model, everything, loss
        assert [reference() for reference in references if reference() is not None] == []
        assert shared_mappings() == before
    finally:
        gc.enable()


@on_ranks(3)
def test_deepcopy_and_averaged_model():
    def make():
        net = Net()
        net.blocks[1].up.weight = net.blocks[0].up.weight
        return net

    twins = Twins(make)
    twins.train(1)
    copies, averages = Twins(), Twins()
    copies.plain, copies.sharded = copy.deepcopy(twins.plain), copy.deepcopy(twins.sharded)
    averages.plain, averages.sharded = AveragedModel(twins.plain), AveragedModel(twins.sharded)
    for _ in range(2):
        twins.train(1)
        averages.plain.update_parameters(twins.plain)
        averages.sharded.update_parameters(twins.sharded)
    copies.train()
    twins.assert_same()
    torch.testing.assert_close(averages.sharded(batch(0, 0)), averages.plain(batch(0, 0)))


@pytest.mark.parametrize("how", ["to_empty", "assign", "assign whole", "double"])
@on_ranks(3)
def test_replaced_parameters(how):
    twins = Twins()
    twins.train(1)
    twins.sharded.zero_grad()
    torch.manual_seed(5)
    twins.plain = Net()
    values = twins.plain.state_dict()
    if how == "assign":
        values = shard_blocks(copy.deepcopy(twins.plain)).state_dict()
    if how == "to_empty":
        twins.sharded.to_empty(device="cpu")
        twins.sharded.head.to_empty(device="cpu")
    if how == "double":
        twins.plain.double(), twins.sharded.double()
        twins.loss = lambda model, rank, step: loss_of(model(batch(rank, step).double()))
    twins.sharded.load_state_dict(values, assign="assign" in how)
    twins.train()


@on_ranks(3)
def test_weights_that_were_put_aside_keep_their_values():
    twins = Twins()
    twins.train(1)
    twins.sharded.zero_grad()
    trained = twins.sharded.state_dict()
    torch.manual_seed(5)
    other = Net()
    twins.sharded.load_state_dict(other.state_dict(), assign=True)
    torch.testing.assert_close(twins.sharded(batch(0, 0)), other(batch(0, 0)))
    twins.sharded.load_state_dict(trained, assign=True)
    twins.train()


@on_ranks(3)
def test_a_state_dict_follows_the_weights_that_were_not_replaced():
    twins = Twins()
    before = twins.sharded.state_dict()
    for model in (twins.plain, twins.sharded):
        model.head.bias = nn.Parameter(torch.ones_like(model.head.bias))
    twins.train()
    torch.testing.assert_close(whole(before["head.weight"]), twins.plain.head.weight)


@on_ranks(2)
def test_a_whole_parameter_in_a_shards_place_is_refused():
    twins = Twins()
    shard = twins.sharded.head.bias
    twins.sharded.head.bias = nn.Parameter(torch.ones(2))
    with pytest.raises(RuntimeError, match=r"'bias' was replaced by a Parameter.*distribute_"):
        twins.sharded(batch(0, 0))
    twins.sharded.head.bias = shard
    twins.train()


@on_ranks(3)
def test_fsdp1s_apply_gathers_only_the_units_around_a_module():
    twins = Twins(shard=lambda model: FSDP(model, auto_wrap_policy=ModuleWrapPolicy([Block])))
    gathered = []

    def initialise(module):
        if isinstance(module, nn.Linear):
            nn.init.eye_(module.weight)
        blocks = twins.sharded.blocks
        gathered.append(sum(not isinstance(block.up.weight, DTensor) for block in blocks))

    twins.sharded.apply(initialise)
    assert max(gathered) == 1
    twins.plain.apply(initialise)
    twins.train()


@on_ranks(2)
def test_a_unit_is_taken_out():
    twins = Twins()
    twins.train(2)
    for model in (twins.plain, twins.sharded):
        del model.blocks[2]
    twins.train()


@pytest.mark.parametrize("wrapped", ["the unit", "a module inside it"])
@on_ranks(3)
def test_whole_tensors_load_through_a_checkpoint_wrapper(wrapped):
    model, plain = Net(), Net()
    for index, block in enumerate(model.blocks):
        if wrapped == "the unit":
            model.blocks[index] = checkpoint_wrapper(block)
        else:
            block.up = checkpoint_wrapper(block.up)
        fully_shard(model.blocks[index])
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model(batch(0, 0)), plain(batch(0, 0)))
