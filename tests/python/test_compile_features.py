"""What a compiled sharded model composes with. The truth is the plain model, or the eager one."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from shardkit.fsdp.wrap import ModuleWrapPolicy
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformer import next_token_loss, sharded_transformer, tokens_of, train_step
from transformers import LlamaConfig, LlamaForCausalLM
from twins import Block, Net, Twins, batch, loss_of, sgd, whole

import shardkit.checkpoint as dcp
from shardkit.checkpoint.state_dict import get_state_dict, set_state_dict
from shardkit.fsdp import FullyShardedDataParallel, fully_shard, summary
from shardkit.optim import SGD

# The first runs the engine's own calls, and the second our operators, as inductor does.
each_backend = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


def on_c10d(function):
    return on_ranks(2, transports=["c10d"])(each_backend(function))


class CompiledTwins(Twins):
    """With `outside`, the graph begins outside the model, and so holds the outermost unit too."""

    def __init__(self, backend, *args, outside=False, fullgraph=True, **options):
        torch._dynamo.reset()
        counters.clear()
        super().__init__(*args, **options)
        model = self.sharded
        target = (lambda *inputs: model(*inputs)) if outside else model  # noqa: PLW0108
        self.compiled = torch.compile(target, backend=backend, fullgraph=fullgraph)

    def sharded_loss(self, step):
        return loss_of(self.compiled(batch(dist.get_rank(), step)))


class Masking(Block):
    def forward(self, x):
        self.up.weight.data.tril_()
        return super().forward(x)


class Reassigning(Block):
    def forward(self, x):
        self.up.weight.data = self.up.weight.data.tril()
        return super().forward(x)


@pytest.mark.parametrize("block", [Masking, Reassigning])
@on_c10d
def test_a_write_to_a_weight_is_kept(backend, block):
    CompiledTwins(backend, lambda: Net(block=block), fullgraph=False).train()


def with_the_last_weight(net, x, rank, step):
    return net.blocks[0](x) @ whole(net.blocks[0].up.weight).T[:, :7]


@on_c10d
def test_a_weight_that_stays_unsharded_is_used_after_its_call(backend):
    options = {"make": lambda: Net(with_the_last_weight), "reshard_after_forward": False}
    CompiledTwins(backend, fullgraph=False, **options).train()
    with pytest.raises(RuntimeError, match="computes with 'weight' outside the call"):
        CompiledTwins(backend, **options).train()


@pytest.mark.parametrize("outside", [False, True])
@on_c10d
def test_a_head_is_replaced_after_compiling(backend, outside):
    twins = CompiledTwins(backend, outside=outside)
    twins.train(1)
    for model in (twins.plain, twins.sharded):
        torch.manual_seed(0)
        model.head = nn.Linear(7, 3)
    twins.train()


@on_c10d
def test_a_compiled_loss_reads_the_head_after_an_eager_forward(backend):
    def head_loss(head, hidden):
        return loss_of(hidden @ head.weight)

    torch._dynamo.reset()
    twins = Twins()
    compiled = torch.compile(head_loss, backend=backend, fullgraph=True)
    twins.loss = lambda model, rank, step: (head_loss if model is twins.plain else compiled)(
        model.head, model(batch(rank, step))
    )
    twins.train()


def recomputed(net, x, rank, step):
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def recomputed_together(net, x, rank, step):
    return checkpoint(lambda y: net.blocks[2](net.blocks[1](y)), x, use_reentrant=False)


def twice(net, x, rank, step):
    return net.blocks[0](net.blocks[1](net.blocks[0](x)))


@on_c10d
@pytest.mark.parametrize("route", [recomputed, recomputed_together, twice])
@pytest.mark.parametrize("outside", [False, True])
def test_routes(backend, route, outside):
    CompiledTwins(backend, lambda: Net(route), outside=outside).train()


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.randn(7))

    def forward(self, x):
        return x + self.bias


@on_c10d
def test_two_calls_with_the_same_gradients_both_count(backend):
    def route(net, x, rank, step):
        return net.blocks[0](x) + net.blocks[0](x.sin())

    CompiledTwins(backend, lambda: Net(route, Shift)).train()


@on_c10d
def test_a_compiled_call_ends_an_unshard(backend):
    twins = CompiledTwins(backend)

    def backward(step):
        twins.sharded.zero_grad()
        if step == 1:
            twins.sharded.blocks[1].unshard()
        twins.backward(step)
        assert all(isinstance(p, DTensor) for p in twins.sharded.parameters())

    twins.train(run=backward)


@on_ranks(2, transports=["c10d"])
def test_a_sequential_root_and_our_optimizer_in_a_compiled_step():
    torch._dynamo.reset()
    counters.clear()
    twins = Twins(
        lambda: nn.Sequential(Block(), Block()),
        lambda model: fully_shard(model, auto_wrap_policy=ModuleWrapPolicy([Block])),
    )
    twins.sharded.compile(backend="aot_eager", fullgraph=True)

    def step(model, optimizer):
        optimizer.zero_grad()
        loss_of(model(batch(0, 0))).backward()
        optimizer.step()

    step(twins.plain, torch.optim.SGD(twins.plain.parameters(), 0.1))
    torch.compile(step, backend="eager")(twins.sharded, SGD(twins.sharded.parameters(), 0.1))
    twins.assert_same()


@on_ranks(2, transports=["c10d"])
def test_a_hugging_face_llama_is_one_graph():
    torch._dynamo.reset()
    counters.clear()
    config = LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=13,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )

    def shard(model):
        for module in (*model.model.layers, model):
            fully_shard(module)
        return model

    twins = Twins(lambda: LlamaForCausalLM(config), shard)
    twins.sharded.compile(backend="aot_eager", fullgraph=True)
    twins.loss = lambda model, rank, step: loss_of(model(tokens_of(rank, step)).logits)
    twins.train(2)
    assert counters["stats"]["unique_graphs"] == 1


@on_c10d
def test_checkpoint_wrappers_inside_units(backend):
    def make():
        return Net(block=lambda: checkpoint_wrapper(Block()))

    CompiledTwins(backend, make).train()


@on_c10d
def test_a_break_between_units(backend):
    def route(net, x, rank, step):
        x = net.blocks[1](net.blocks[0](x))
        torch._dynamo.graph_break()
        return net.blocks[2](x)

    CompiledTwins(backend, lambda: Net(route), fullgraph=False).train()


@on_c10d
def test_tied_frozen_and_unused_weights(backend):
    def make():
        net = Net()
        net.blocks[2].up.weight = net.blocks[0].up.weight
        net.blocks[1].down.weight.requires_grad_(False)
        net.blocks[1].unused = nn.Parameter(torch.ones(5))
        return net

    twins = CompiledTwins(backend, make)
    twins.train()
    for model in (twins.plain, twins.sharded):
        model.blocks[1].down.weight.requires_grad_(True)
        model.blocks[0].down.bias.requires_grad_(False)
    twins.train()


@on_ranks(3)
@each_backend
def test_accumulation_and_eager_calls_in_between(backend):
    twins = CompiledTwins(backend)

    def microbatches(step):
        for index in range(3):
            twins.sharded.set_requires_gradient_sync(index == 2)
            twins.plain_backward(3 * step + index)
            eager = (step + index) % 2 == 0
            (Twins if eager else CompiledTwins).sharded_loss(twins, 3 * step + index).backward()
        with torch.no_grad():
            x = batch(0, step)
            torch.testing.assert_close(twins.compiled(x), twins.plain(x))

    twins.train(run=microbatches)
    with torch.inference_mode():
        torch.testing.assert_close(twins.compiled(batch(0, 0)), twins.plain(batch(0, 0)))


@on_c10d
def test_mixed_precision_equals_eager(backend):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    compiled, eager = CompiledTwins(backend, mp_policy=policy), Twins(mp_policy=policy)
    for twins in (compiled, eager):
        twins.sharded_loss(0).backward()
    torch.testing.assert_close(
        *([whole(p.grad) for p in twins.sharded.parameters()] for twins in (compiled, eager))
    )


@on_c10d
def test_staying_gathered_saves_the_second_gather(backend):
    twins = CompiledTwins(backend, reshard_after_forward=False)
    twins.train(1)
    assert [unit.gathers for unit in summary(twins.sharded)] == [1] * 4


@on_c10d
def test_the_fsdp1_front(backend):
    def shard(model):
        return FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy([Block]))

    CompiledTwins(backend, shard=shard).train()


@dataclasses.dataclass
class Output:
    value: torch.Tensor


class Wrapping(Block):
    def forward(self, x):
        return Output(super().forward(x))


@on_c10d
def test_outputs_in_a_dataclass(backend):
    def route(net, x, rank, step):
        return net.blocks[1](net.blocks[0](x).value).value

    CompiledTwins(backend, lambda: Net(route, Wrapping)).train()


@on_ranks(2, transports=["c10d"])
def test_dynamic_lengths_need_one_graph():
    torch._dynamo.reset()
    counters.clear()
    eager, model = sharded_transformer(layers=2), sharded_transformer(layers=2)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, length in enumerate([25, 39, 14]):
        tokens = tokens_of(dist.get_rank(), step, length + dist.get_rank())
        for each in (eager, compiled):
            next_token_loss(each, tokens).backward()
    assert counters["stats"]["unique_graphs"] == 1
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, eager)))


@on_ranks(2, transports=["shm"])
def test_loading_between_steps(tmp_path):
    torch._dynamo.reset()
    counters.clear()
    compiled = torch.compile(sharded_transformer(layers=2), backend="aot_eager", fullgraph=True)
    optimizer = sgd(compiled)
    train_step(compiled, optimizer, 0)
    state = dict(zip(("model", "optimizer"), get_state_dict(compiled, optimizer), strict=True))
    dcp.save(state, checkpoint_id=tmp_path)
    first = [train_step(compiled, optimizer, step) for step in (1, 2)]
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(
        compiled, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert [train_step(compiled, optimizer, step) for step in (1, 2)] == first
    assert counters["stats"]["unique_graphs"] == 1


@on_ranks(2)
@each_backend
@pytest.mark.parametrize("outside", [False, True])
def test_the_step_after_an_exception_is_clean(backend, outside):
    class Indexing(Block):
        def forward(self, x):
            return super().forward(x).index_select(0, (x[:, 0] > 1e6).long() * 99)

    twins = CompiledTwins(backend, lambda: Net(block=Indexing), outside=outside)
    twins.train(1)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        twins.compiled(batch(dist.get_rank(), 0) + 1e7)
    twins.train(2)

    # On one rank alone, and with the traceback still alive.
    with pytest.raises((IndexError, RuntimeError), match="out of") as caught:
        twins.compiled(batch(dist.get_rank(), 0) + 1e7 * dist.get_rank()).sum().backward()
    twins.sharded.reset_iter_state()
    del caught
    twins.train(2)


@on_c10d
def test_backward_for_some_inputs_only(backend):
    twins = CompiledTwins(backend)
    x = batch(dist.get_rank(), 0).requires_grad_()
    ours, theirs = (torch.autograd.grad(loss_of(f(x)), x) for f in (twins.compiled, twins.plain))
    torch.testing.assert_close(ours, theirs)
    assert all(p.grad is None for p in twins.sharded.parameters())

    chosen = twins.sharded.blocks[1].up.weight
    twins.sharded_loss(0).backward(inputs=[chosen])
    twins.plain_backward(0)
    torch.testing.assert_close(whole(chosen.grad), twins.plain.blocks[1].up.weight.grad)
    assert sum(p.grad is not None for p in twins.sharded.parameters()) == 1
    with pytest.raises(RuntimeError, match="cannot return the gradient of a sharded parameter"):
        torch.autograd.grad(twins.sharded_loss(0), chosen)


@on_c10d
def test_a_write_between_forward_and_backward_is_refused(backend):
    twins = CompiledTwins(backend)
    loss = twins.sharded_loss(0)
    with torch.no_grad():
        twins.sharded.blocks[1].up.weight.mul_(2)
    twins.sharded_loss(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_a_gather_sees_a_write_earlier_in_the_function():
    torch._dynamo.reset()
    twins = Twins(Block, fully_shard)

    @torch.no_grad()
    def scale_and_call(model, x):
        model.up.weight.mul_(2)
        return model(x)

    x = batch(0, 0)
    ours = torch.compile(scale_and_call, backend="aot_eager")(twins.sharded, x)
    torch.testing.assert_close(ours, scale_and_call(twins.plain, x))


@pytest.mark.parametrize("compiled", [False, True])
@on_ranks(2)
def test_compiled_autograd_trains_as_the_plain_model(compiled):
    torch._dynamo.reset()
    twins = Twins()
    if compiled:
        twins.sharded.compile(backend="aot_eager", fullgraph=True)

    def backward(step):
        twins.plain_backward(step)
        loss = twins.sharded_loss(step)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
            assert torch._dynamo.compiled_autograd.compiled_autograd_enabled

    twins.train(run=backward)
