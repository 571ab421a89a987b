"""Mistakes and exceptions in training: what is refused, and what works afterwards."""

import sys

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing._internal.two_tensor import TwoTensor
from twins import WIDTH, Block, Net, Twins, batch, loss_of, sgd, shard_blocks

from shardkit.fsdp import fully_shard


class ExpectedError(Exception):
    pass


def throw(*_):
    raise ExpectedError


@on_ranks(2)
def test_skipping_a_unit_with_no_root_above_it_is_an_error():
    first, second = fully_shard(Block()), fully_shard(nn.Linear(WIDTH, 2))
    with pytest.raises(RuntimeError, match=r'out of step.*"Block".*"Linear"'):
        (second if dist.get_rank() else first)(batch(0, 0))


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


@pytest.mark.parametrize("exception", [ExpectedError, KeyboardInterrupt])
@pytest.mark.parametrize("then", ["a step", "the same call", "a state dict", "a reset"])
@on_ranks(2)
def test_an_exception_in_a_module_called_directly(exception, then):
    def interrupt(*_):
        raise exception

    twins = Twins()
    model, x = twins.sharded, batch(0, 0)
    with model.head.register_forward_pre_hook(interrupt), pytest.raises(exception):
        model.head(x)
    if then == "the same call":
        torch.testing.assert_close(model.head(x), twins.plain.head(x))
    elif then == "a state dict":
        assert all(isinstance(value, DTensor) for value in model.state_dict().values())
    elif then == "a reset":
        model.reset_iter_state()
    twins.train(2)


@pytest.mark.parametrize("where", ["before forward", "in forward", "in the loss", "in backward"])
@on_ranks(3)
def test_all_ranks_carry_on_after_an_exception_on_one(where):
    def route(net, x, rank, step):
        x = net.blocks[0](x)
        if (step, where) == (100, "in forward"):
            throw()
        if (step, where) == (100, "in backward"):
            x.register_hook(throw)
        return net.blocks[1](x)

    def failing_step():
        if where == "before forward":
            throw()
        loss = twins.sharded_loss(100)
        if where == "in the loss":
            loss.register_hook(throw)
        loss.backward()

    twins = Twins(lambda: Net(route))
    twins.train(1)
    with pytest.raises(ExpectedError if dist.get_rank() == 1 else RuntimeError):
        failing_step() if dist.get_rank() == 1 else twins.sharded_loss(0).backward()
    twins.sharded.reset_iter_state()
    dist.barrier()
    twins.train(2)


@on_ranks(2)
def test_a_parameter_that_keeps_its_data_elsewhere_is_refused():
    model = nn.Linear(2, 3)
    model.weight = nn.Parameter(TwoTensor(torch.ones(3, 2), torch.ones(3, 2)))
    with pytest.raises(RuntimeError, match=r'"weight": it is a TwoTensor'):
        fully_shard(model)


@on_ranks(2)
def test_an_interrupt_just_after_the_gather_leaves_no_call_open():
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "enter":
            raise KeyboardInterrupt

    twins = Twins()
    sys.setprofile(interrupt)  # An exception ends it.
    with pytest.raises(KeyboardInterrupt):
        twins.sharded(batch(0, 0))
    twins.train(2)
