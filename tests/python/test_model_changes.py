"""Copying, editing and dropping a model after it has been sharded."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import device_type, on_ranks
from shardkit.fsdp.wrap import ModuleWrapPolicy
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrizations, parametrize
from torch.optim.swa_utils import AveragedModel
from twins import WIDTH, Block, Net, Twins, batch, loss_of, sgd, shard_blocks, whole

from shardkit.fsdp import FullyShardedDataParallel as FSDP
from shardkit.fsdp import fully_shard, register_fsdp_forward_method, summary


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
        twins.sharded.to_empty(device=device_type())
        twins.sharded.head.to_empty(device=device_type())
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


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.left = nn.Parameter(torch.randn(base.in_features, 2) / 4)
        self.right = nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.right(x @ self.left)


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


def add_adapters(model):
    for block in model.blocks:
        block.up = Adapter(block.up)


def add_rows(model):
    head = model.head
    head.weight = nn.Parameter(torch.cat([whole(head.weight).detach(), torch.randn(3, 7)]))
    head.bias = nn.Parameter(torch.randn(5))


def add_a_unit(model):
    torch.manual_seed(4)
    block = Block()
    model.blocks.insert(1, fully_shard(block) if hasattr(model, "reshard") else block)


def exchange_layers(model):
    first, second, _ = model.blocks
    first.up, second.up = second.up, first.up


def untie(model):
    layer = model.blocks[1].up
    layer.weight = model.blocks[0].up.weight
    model(batch(0, 0))
    layer.weight = nn.Parameter(layer.weight.detach() * 2)


CHANGES = {
    "head": lambda model: setattr(model, "head", nn.Linear(7, 3)),
    "adapters": add_adapters,
    "rows": add_rows,
    "module": lambda model: model.blocks.insert(1, Block()),
    "unit": add_a_unit,
    "parametrization": lambda model: parametrize.register_parametrization(
        model.head, "weight", Doubling()
    ),
    "weight norm": lambda model: parametrizations.weight_norm(model.blocks[1].up),
    "moved": lambda model: setattr(model.blocks[0], "up", model.blocks.pop(2).up),
    "exchanged": exchange_layers,
    "untied": untie,
}


@pytest.mark.parametrize("when", ["at once", "after steps", "after a forward"])
@pytest.mark.parametrize("change", CHANGES)
@on_ranks(3)
def test_a_model_that_changes_trains_as_the_plain_one(change, when):
    twins = Twins()
    if when != "at once":
        twins.train(2)
    for model in (twins.plain, twins.sharded):
        model.zero_grad()
        if when == "after a forward":
            model(batch(0, 0))
        torch.manual_seed(7 + (dist.get_rank() if model is twins.sharded else 0))
        CHANGES[change](model)
    twins.train()
    assert all(isinstance(param, DTensor) for param in twins.sharded.parameters())
    assert sum(unit.whole_bytes for unit in summary(twins.sharded)) == sum(
        param.nbytes for param in twins.plain.parameters()
    )


@on_ranks(3)
def test_what_holds_an_added_parameter_follows_it():
    twins = Twins()
    optimizers, states = [], []
    for model in (twins.plain, twins.sharded):
        torch.manual_seed(1)
        model.head = nn.Linear(7, 3)
        model.head.weight.register_hook(lambda grad: grad.sign())
        held = list(model.head.parameters())
        optimizers.append((torch.optim.Adagrad(held, initial_accumulator_value=1), held))
    for step in range(3):
        twins.backward(step)
        for optimizer, held in optimizers:
            nn.utils.clip_grad_norm_(held, 0.1)
            optimizer.step()
            optimizer.zero_grad()
    twins.assert_same()

    for model in (twins.plain, twins.sharded):
        torch.manual_seed(2)
        add_adapters(model)
        states.append(model.state_dict())
    twins.train()
    torch.testing.assert_close({key: whole(value) for key, value in states[1].items()}, states[0])


@on_ranks(2)
def test_a_parameter_that_the_first_forward_makes():
    def route(net, x, rank, step):
        if not hasattr(net, "scale"):
            net.scale = nn.Parameter(torch.ones(7))
        return x * net.scale

    twins = Twins(lambda: Net(route))
    twins.backward(0)
    sgd(twins.plain).step(), sgd(twins.sharded).step()
    twins.train()


@on_ranks(2)
def test_ranks_that_add_different_parameters_are_refused():
    model = shard_blocks(Net())
    model.head = nn.Linear(7, 3 + dist.get_rank())
    with pytest.raises(RuntimeError, match=r'rank 0 has "head.weight" float32 \[3, 7\]'):
        model(batch(0, 0))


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


class Prompted(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.prompt = nn.Parameter(torch.ones(WIDTH))
        self.model = model

    def forward(self, x, rank=0, step=0):
        return self.model(x * self.prompt)


def prompted_twins():
    twins = Twins()
    twins.plain, twins.sharded = Prompted(twins.plain), Prompted(twins.sharded)
    return twins


@on_ranks(3)
def test_a_step_on_unreduced_parameters_around_a_sharded_model_is_refused():
    twins = prompted_twins()
    with pytest.raises(RuntimeError, match="different gradients for 'prompt' of a Prompted"):
        twins.train()
    assert twins.sharded.prompt.eq(1).all()


@pytest.mark.parametrize("remedy", ["shard", "all-reduce"])
@on_ranks(3)
def test_parameters_around_a_sharded_model_train_once_they_are_reduced(remedy):
    twins = prompted_twins()

    def run(step):
        twins.backward(step)
        if remedy == "all-reduce":
            dist.all_reduce(twins.sharded.prompt.grad.div_(3))

    if remedy == "shard":
        fully_shard(twins.sharded)
    twins.train(run=run)


@on_ranks(2)
def test_a_unit_whose_tied_weight_was_replaced_no_longer_gathers_its_owner():
    def tied():
        net = Net()
        net.head = nn.Linear(WIDTH, 13)
        net.head.weight = net.blocks[0].up.weight
        return net

    twins = Twins(tied)
    twins.train(1)
    for model in (twins.plain, twins.sharded):
        torch.manual_seed(1)
        model.head = nn.Linear(WIDTH, 2)
    twins.train(1)
    twins.sharded(batch(0, 0))
    assert isinstance(twins.sharded.blocks[0].down.weight, DTensor)
