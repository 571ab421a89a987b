"""Unusual models and uses, against one process that trains the plain model."""

import copy
import gc
import random
import warnings
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Block, Net, Twins, batch, loss_of, sgd, shard_blocks, whole

import shardkit.optim
from shardkit.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method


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


class OddBlock(Block):
    """Fewer rows than ranks, no rows, a scalar, and a second dtype."""

    def __init__(self):
        super().__init__()
        self.row = nn.Parameter(torch.rand(1, WIDTH))
        self.nothing = nn.Parameter(torch.rand(0, WIDTH))
        self.scalar = nn.Parameter(torch.rand(()))
        self.precise = nn.Parameter(torch.rand(WIDTH, dtype=torch.float64))

    def forward(self, x):
        x = super().forward(x) * self.row * self.scalar + self.nothing.sum(0)
        return (x * self.precise).float()


@on_ranks(1, 2, 3, 4)
def test_odd_shapes_and_dtypes():
    twins = Twins(lambda: Net(block=OddBlock))
    twins.train()
    theirs = max(p.grad.abs().max() for p in twins.plain.parameters() if p.numel())
    ours = shardkit.optim.clip_grad_norm_(twins.sharded.parameters(), 1e9, float("inf"))
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)


@pytest.mark.parametrize("when", ["before", "between", "after"])
@on_ranks(3)
def test_a_weight_tied_across_units(when):
    def tie(model):
        model.blocks[2].up.weight = model.blocks[0].up.weight
        return model

    def shard(model):
        fully_shard((tie(model) if when == "before" else model).blocks[0])
        fully_shard((tie(model) if when == "between" else model).blocks[1])
        fully_shard(model.blocks[2])
        fully_shard(model)
        return tie(model) if when == "after" else model

    twins = Twins(shard=shard)
    tie(twins.plain)
    twins.train()
    assert twins.sharded.blocks[2].up.weight is twins.sharded.blocks[0].up.weight


@on_ranks(3)
def test_ranks_use_different_parameters():
    def make():
        net = Net(lambda net, x, rank, step: x * net.experts[(rank + step) % 4])
        net.experts = nn.ParameterList(torch.rand(WIDTH) for _ in range(5))
        return net

    twins = Twins(make)
    twins.train()
    assert twins.sharded.experts[4].grad is None


@on_ranks(2, 3)
def test_ranks_skip_repeat_and_reorder_units():
    def route(net, x, rank, step):
        choice = random.Random(100 * step + rank)
        for _ in range(choice.randrange(5)):
            x = choice.choice(net.blocks)(x / 2)
        return x

    Twins(lambda: Net(route)).train(12)


@on_ranks(2)
def test_skipping_a_unit_with_no_root_above_it_is_an_error():
    first, second = fully_shard(Block()), fully_shard(nn.Linear(WIDTH, 2))
    with pytest.raises(RuntimeError, match=r'out of step.*"Block".*"Linear"'):
        (second if dist.get_rank() else first)(batch(0, 0))


@on_ranks(2)
def test_evaluation_before_the_optimizer_is_built():
    twins = Twins()
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        with mode():
            torch.testing.assert_close(twins.sharded(batch(0, 0)), twins.plain(batch(0, 0)))
        assert all(isinstance(p, DTensor) for p in twins.sharded.parameters())
    twins.train()


@dataclass
class Record:
    value: torch.Tensor


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Plain:
    def __init__(self, value):
        self.inner = {"list": [value], "self": self}


WRAPPINGS = {
    "dataclass": (Record, lambda out: out.value),
    "slots": (Slotted, lambda out: out.value),
    "object": (Plain, lambda out: out.inner["list"][0]),
    "closure": (lambda x: lambda: x, lambda out: out()),
    "edited view": (lambda x: x.view(-1), lambda out: out.mul_(0.5).view(-1, WIDTH)),
    "edited": (lambda x: x, lambda out: out.mul_(0.5)),
}


@pytest.mark.parametrize("kind", WRAPPINGS)
@on_ranks(2)
def test_outputs_of_any_shape(kind):
    wrap, unwrap = WRAPPINGS[kind]

    class Wrapping(Block):
        def forward(self, x):
            return wrap(super().forward(x))

    def route(net, x, rank, step):
        for block in net.blocks:
            x = unwrap(block(x))
        return x

    Twins(lambda: Net(route, Wrapping)).train()


class Storing(Block):
    def forward(self, x):
        self.stored = self.up(x).square().mean()
        return super().forward(x)


@on_ranks(2)
def test_a_loss_from_a_stored_activation():
    twins = Twins(lambda: Net(block=Storing))
    main_loss = twins.loss
    twins.loss = lambda model, *args: main_loss(model, *args) + sum(b.stored for b in model.blocks)
    twins.train()
    twins.sharded(batch(0, 0))
    with pytest.raises(RuntimeError, match=r'"up.weight" of unit "blocks.1".*not gathered'):
        twins.sharded.blocks[1].stored.backward()
    twins.train()


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("region", ["a unit", "two units", "inside a unit", "the model"])
@on_ranks(2)
def test_two_forwards_and_one_backward_with_checkpointing(reentrant, region):
    def recomputed(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    class Inside(Block):
        def forward(self, x):
            return x + recomputed(self.down, recomputed(self.up, x).tanh())

    def route(net, x, rank, step):
        a, b, c = net.blocks
        if region == "a unit":
            return recomputed(c, b(recomputed(a, x)))
        return c(recomputed(lambda x: b(a(x)), x) if region == "two units" else b(a(x)))

    def loss(model, rank, step):
        call = (lambda x: recomputed(model, x)) if region == "the model" else model
        return sum(loss_of(call(batch(rank, s).requires_grad_())) for s in (step, step + 9))

    twins = Twins(lambda: Net(route, Inside if region == "inside a unit" else Block))
    twins.loss = loss
    twins.train()


@pytest.mark.parametrize("reentrant", [True, False])
@on_ranks(2)
def test_recomputation_casts_its_inputs(reentrant):
    def route(net, x, rank, step):
        for block in net.blocks:
            x = checkpoint(block, x.float(), use_reentrant=reentrant) if step else block(x.float())
        return x

    model = shard_blocks(Net(route), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    grads = []
    for step in (0, 1):
        model.zero_grad()
        loss_of(model(batch(dist.get_rank(), 0).requires_grad_(), 0, step)).backward()
        grads.append([whole(p.grad) for p in model.parameters()])
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@on_ranks(3)
def test_accumulation_with_a_parameter_first_used_last():
    twins = Twins(lambda: Net(lambda net, x, rank, step: net.blocks[step % 3 // 2](x)))

    def run(step):
        for micro in range(3):
            twins.sharded.set_requires_gradient_sync(micro == 2)
            twins.backward(3 * step + micro)

    twins.train(run=run)


@on_ranks(2)
def test_accumulation_is_in_the_reduce_dtype():
    model = fully_shard(
        nn.Linear(1, 3), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    )
    for value in (1024.0, 1.0, 1.0):  # bfloat16 would lose the ones.
        model.set_requires_gradient_sync(False)
        model(torch.tensor([value])).sum().backward()
    model.set_requires_gradient_sync(True)
    model(torch.zeros(1)).sum().backward()
    assert whole(model.weight.grad).eq(1026).all()


@on_ranks(2)
def test_gradients_that_were_not_synced_follow_zero_grad():
    twins = Twins()
    for set_to_none in (True, False):
        twins.sharded.set_requires_gradient_sync(False)
        twins.backward(9)
        twins.sharded.set_requires_gradient_sync(True)
        twins.sharded.zero_grad(set_to_none)
        if not set_to_none:
            with pytest.raises(RuntimeError, match="edited in place"):
                twins.sharded_loss(0).backward()
        twins.train()


@on_ranks(2)
def test_retain_graph_create_graph_and_autograd_grad():
    twins = Twins()

    def twice(step):
        loss = twins.sharded_loss(step)
        loss.backward(retain_graph=True)
        loss.backward()
        twins.plain_backward(step)
        twins.plain_backward(step)

    twins.train(run=twice)
    x = batch(0, 0).requires_grad_()
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).sum(), x) for m in (twins.sharded, twins.plain))
    )
    twins.assert_same()
    with pytest.raises(RuntimeError, match=r"autograd\.grad cannot"):
        torch.autograd.grad(twins.sharded_loss(0), twins.sharded.head.bias, allow_unused=True)
    with pytest.raises(RuntimeError, match="create_graph is not supported"):
        torch.autograd.grad(twins.sharded(x).sum(), x, create_graph=True)

    def only_one(step):
        twins.sharded_loss(step).backward(inputs=[twins.sharded.blocks[1].up.weight])
        twins.plain_backward(step)
        for name, param in twins.plain.named_parameters():
            param.grad = param.grad if name == "blocks.1.up.weight" else None

    twins.train(run=only_one)


class ExpectedError(Exception):
    pass


def throw(*_):
    raise ExpectedError


@on_ranks(3)
def test_the_step_after_an_exception_is_clean():
    def route(net, x, rank, step):
        for index, block in enumerate(net.blocks):
            x = block(x)
            if index == rank and step == 100:
                throw()
            if index == rank and step == 101:
                x.register_hook(throw)
        return x

    twins = Twins(lambda: Net(route))

    def run(step):
        twins.sharded.set_requires_gradient_sync(step < 2)
        twins.sharded_loss(7).backward()
        with pytest.raises(ExpectedError):
            twins.sharded_loss(100 + step % 2).backward()
        assert all(isinstance(p, DTensor) for p in twins.sharded.parameters())
        twins.sharded.zero_grad(set_to_none=step % 2 == 0)
        twins.sharded.set_requires_gradient_sync(True)
        twins.backward(step)

    twins.train(4, run)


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


@on_ranks(2)
def test_modules_and_methods_called_directly():
    class Methods(Net):
        def scaled(self, x):
            return self(x) * self.head.bias

    twins = Twins(Methods)
    register_fsdp_forward_method(twins.sharded, "scaled")
    for call in (
        lambda m, x: m.forward(x),
        lambda m, x: m.scaled(x),
        lambda m, x: m.head(m.blocks[1](x)),
        lambda m, x: m.blocks[2].up(x),
    ):
        twins.loss = lambda model, rank, step, call=call: loss_of(call(model, batch(rank, step)))
        twins.train(2)


@on_ranks(3)
def test_the_optimizer_steps_inside_backward():
    twins = Twins()
    for model in (twins.plain, twins.sharded):
        optimizers = {p: torch.optim.SGD([p], lr=0.1, momentum=0.9) for p in model.parameters()}

        def step(param, optimizers=optimizers):
            optimizers[param].step()
            optimizers[param].zero_grad()

        for param in model.parameters():
            param.register_post_accumulate_grad_hook(step)
        model.head.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    # A penalty gives a parameter a second gradient, which does not pass through its unit.
    main_loss = twins.loss
    twins.loss = lambda model, *args: (
        main_loss(model, *args) + whole(model.blocks[1].up.weight).square().sum()
    )
    for step in range(3):
        twins.backward(step)
    twins.assert_same()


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


@on_ranks(4)
def test_ranks_seeded_differently():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    torch.manual_seed(dist.get_rank())
    model = shard_blocks(Net(block=OddBlock), mesh=mesh)
    model.head.weight.to_local().detach().normal_()
    output = model(batch(0, 0)).detach()
    for tensor in (output, *(whole(p).detach() for p in model.parameters())):
        first = tensor.clone()
        dist.broadcast(first, 0)
        assert torch.equal(tensor, first)


@pytest.mark.parametrize("order", [2, 1, float("inf")])
@on_ranks(3)
def test_clipping_sharded_and_plain_parameters_together(order):
    twins = Twins(shard=lambda model: shard_blocks(model, ignored_params={model.head.bias}))

    def run(step):
        twins.backward(step)
        twins.sharded.head.bias.grad = twins.plain.head.bias.grad.clone()
        theirs = nn.utils.clip_grad_norm_(twins.plain.parameters(), 0.1, order)
        ours = shardkit.optim.clip_grad_norm_(twins.sharded.parameters(), 0.1, order)
        assert type(ours) is torch.Tensor
        torch.testing.assert_close(ours, theirs)

    twins.train(run=run)


@on_ranks(2)
def test_a_buffer_left_unset_after_meta_construction():
    with torch.device("meta"):
        model = Net()
        for name in ("forgotten", "filled", "assigned"):
            model.blocks[1].up.register_buffer(name, torch.ones(3), persistent=False)
    shard_blocks(model)
    with pytest.raises(RuntimeError, match="still on the meta device"):
        model(batch(0, 0))
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    model.load_state_dict(Net().state_dict())
    model.blocks[1].up.filled.fill_(1)
    model.blocks[1].up.assigned = torch.ones(3)
    with pytest.warns(UserWarning, match="buffer 'up.forgotten' of Linear was built on the meta"):
        model(batch(0, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        twins = Twins()
        twins.sharded = model
        twins.train()


@on_ranks(2)
def test_a_write_inside_forward_is_reported():
    model = fully_shard(nn.Embedding(5, 4, max_norm=0.1))
    before = whole(model.weight)
    with pytest.warns(UserWarning, match='wrote to "weight"'):
        assert model(torch.tensor([1, 4])).norm(dim=1).max() < 0.11
    assert torch.equal(whole(model.weight), before)


@on_ranks(2)
def test_a_step_between_forward_and_backward_is_an_error():
    model = shard_blocks(Net())
    optimizer = sgd(model)
    loss_of(model(batch(0, 0))).backward()
    loss = loss_of(model(batch(0, 0)))
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(3)
def test_models_that_differ():
    model = nn.Linear(2, 3 + (dist.get_rank() == 2))
    with pytest.raises(RuntimeError, match=r'rank 0 has "weight" float32 \[3, 2\] where rank 2'):
        fully_shard(model)
    assert type(model.weight) is nn.Parameter


@on_ranks(2)
def test_a_write_to_a_shard_inside_forward_is_refused():
    def route(net, x, rank, step):
        if step == 9:
            with torch.no_grad():
                net.blocks[1].up.weight.mul_(1)
        return net.blocks[1](x)

    twins = Twins(lambda: Net(route))
    twins.train(1)
    with pytest.raises(RuntimeError, match=r'"up.weight" of unit "blocks.1" was written to inside'):
        twins.sharded_loss(9)
    twins.train(2)


@on_ranks(2)
def test_a_weight_given_other_memory_in_forward_still_trains():
    class Repacking(Block):
        def forward(self, x):
            self.up.weight.data = self.up.weight.data.clone()
            return super().forward(x)

    with pytest.warns(UserWarning, match=r'wrote to "up.weight"'):
        Twins(lambda: Net(block=Repacking)).train()
