"""A steady step makes no new gradient objects, and nobody can tell."""

import gc
import weakref

import pytest
from ranks import on_ranks
from torch.distributed.tensor import DTensor
from twins import Net, Twins, batch, loss_of, shard_blocks, whole


def next_step(twins, step):
    twins.plain.zero_grad()
    twins.sharded.zero_grad()
    twins.backward(step)
    twins.assert_same()


@on_ranks(3)
def test_a_steady_step_makes_no_dtensor():
    twins = Twins()
    twins.train(1)
    made, make = [], DTensor.__new__
    DTensor.__new__ = lambda *args, **kwargs: made.append(1) or make(*args, **kwargs)
    try:
        twins.sharded.zero_grad()
        twins.sharded_loss(1).backward()
        steady = len(made)
        kept = twins.sharded.head.weight.grad
        twins.sharded.zero_grad()
        twins.sharded_loss(2).backward()
    finally:
        DTensor.__new__ = make
    assert (steady, len(made)) == (0, 1)
    assert twins.sharded.head.weight.grad is not kept


HOLDS = {
    "itself": lambda grad: grad,
    "detached": lambda grad: grad.detach(),
    "local": lambda grad: grad.to_local(),
    "view": lambda grad: grad.to_local().view(-1),
    "array": lambda grad: grad.to_local().numpy(),
    "storage": lambda grad: grad.to_local().untyped_storage(),
}


@pytest.mark.parametrize("hold", HOLDS)
@on_ranks(2)
def test_a_gradient_that_the_program_holds_keeps_its_values(hold):
    def values():
        return whole(held).tolist() if isinstance(held, DTensor) else held.tolist()

    twins = Twins()
    twins.train(2)
    held = HOLDS[hold](twins.sharded.head.weight.grad)
    before = values()
    next_step(twins, 5)
    assert values() == before


@on_ranks(2)
def test_a_new_gradient_has_nothing_of_the_last():
    twins = Twins()
    twins.train(2)
    weight, bias, other = *twins.sharded.head.parameters(), twins.sharded.blocks[0].up.bias
    weight.grad.note = "clipped"
    reference = weakref.ref(bias.grad)
    other.grad.to_local().share_memory_()
    next_step(twins, 5)
    assert not hasattr(weight.grad, "note")
    assert reference() is None
    assert not other.grad.to_local().is_shared()


@on_ranks(2)
def test_a_model_with_gradients_is_converted():
    twins = Twins()
    twins.train(2)
    for model in (twins.plain, twins.sharded):
        model.head.double().float()
    next_step(twins, 5)


@on_ranks(2)
def test_a_retained_graph_serves_a_later_backward_for_some_inputs():
    twins = Twins()
    losses = sum(twins.loss(twins.plain, rank, 0) for rank in range(2)) / 2, twins.sharded_loss(0)
    for model, loss in zip((twins.plain, twins.sharded), losses, strict=True):
        loss.backward(retain_graph=True)
        loss.backward(inputs=[model.blocks[0].up.weight])
    twins.assert_same()


@on_ranks(2)
def test_a_model_that_its_parameters_refer_to_is_collected():
    model = shard_blocks(Net())
    loss_of(model(batch(0, 0))).backward()
    model.head.weight.owner = model
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
