"""Unusual models and uses, against one process that trains the plain model."""

import functools
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from ranks import device_type, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Block, Net, Twins, batch, loss_of, shard_blocks, whole

import shardkit.optim
from shardkit.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method, summary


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
        torch.autograd.grad(
            twins.sharded_loss(0), list(twins.sharded.parameters()), allow_unused=True
        )
    with pytest.raises(RuntimeError, match="create_graph is not supported"):
        torch.autograd.grad(twins.sharded(x).sum(), x, create_graph=True)

    def only_one(step):
        twins.sharded_loss(step).backward(inputs=[twins.sharded.blocks[1].up.weight])
        twins.plain_backward(step)
        for name, param in twins.plain.named_parameters():
            param.grad = param.grad if name == "blocks.1.up.weight" else None

    twins.train(run=only_one)

    def only_the_unsharded_head(step):
        twins.sharded_loss(step).backward(inputs=[twins.sharded.head.weight])
        twins.plain_backward(step)
        for name, param in twins.plain.named_parameters():
            param.grad = param.grad if name == "head.weight" else None

    twins.train(run=only_the_unsharded_head)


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


@on_ranks(2)
def test_a_module_called_directly_may_call_itself():
    class Recursive(Block):
        def forward(self, x, depth=2):
            return super().forward(self(x, depth - 1) if depth else x)

    twins = Twins(lambda: Net(block=Recursive), shard=fully_shard)
    twins.loss = lambda model, rank, step: loss_of(model.blocks[0](batch(rank, step)))
    twins.train(2)


@on_ranks(2)
def test_a_module_called_directly_has_its_keywords_cast():
    twins = Twins(mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    expected = twins.plain.head.bfloat16()(batch(0, 0).bfloat16())
    assert torch.equal(twins.sharded.head(input=batch(0, 0)), expected)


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


@on_ranks(4)
def test_ranks_seeded_differently():
    mesh = init_device_mesh(device_type(), (2, 2), mesh_dim_names=("replicate", "shard"))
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


@on_ranks(3)
def test_gradients_that_torch_keeps_lazy():
    """That of `conj` is a flag on a view, and that of `sgn` has no memory."""

    class Lazy(Block):
        def __init__(self):
            super().__init__()
            self.turn = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
            self.sign = nn.Parameter(torch.randn(WIDTH))

        def forward(self, x):
            return (super().forward(x) * (1 + 2j) * self.turn.conj()).real * self.sign.sgn() / 4

    twins = Twins(lambda: Net(block=Lazy))
    twins.backward(0)
    for ours, theirs in zip(twins.sharded.parameters(), twins.plain.parameters(), strict=True):
        expected = torch.zeros_like(theirs) if theirs.grad._is_zerotensor() else theirs.grad
        rows = [*expected.chunk(3), expected[:0]][dist.get_rank()]
        torch.testing.assert_close(ours.grad.to_local(), rows)


@on_ranks(3)
def test_stock_adam_steps_an_uneven_complex_weight():
    class Turning(nn.Module):
        def __init__(self):
            super().__init__()
            self.turn = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))

        def forward(self, x):
            return (x * self.turn).abs()

    for foreach in (False, True):
        adam = functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3, foreach=foreach)
        Twins(lambda: Net(block=Turning)).train(theirs=lambda m, adam=adam: adam(m.parameters()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@on_ranks(2)
def test_a_unit_with_a_scripted_module_inside():
    Twins(lambda: Net(block=lambda: nn.Sequential(Block(), torch.jit.script(nn.Tanh())))).train()


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        return x + self.shift


@on_ranks(2)
def test_a_unit_whose_backward_needs_no_weights():
    twins = Twins(lambda: Net(block=Shift))
    for block in twins.sharded.blocks:
        block.set_unshard_in_backward(False)
    twins.train()
    assert [unit.gathers for unit in summary(twins.sharded)[1:]] == [3, 3, 3]
