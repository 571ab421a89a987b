"""Every part of a gradient is accounted for, whatever happens between the microbatches."""

import functools

import pytest
import torch
import torch.distributed as dist
from ranks import device_type, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from twins import WIDTH, Net, Twins, batch, loss_of, sgd, whole

import shardkit.optim
from shardkit.fsdp import fully_shard, summary

SETTERS = ["set_requires_gradient_sync", "set_requires_all_reduce"]


@functools.cache
def mesh_2d():
    return init_device_mesh(device_type(), (2, 2), mesh_dim_names=("outer", "inner"))


def unsynced_backward(twins, setter, step=9):
    getattr(twins.sharded, setter)(False)
    twins.backward(step)
    getattr(twins.sharded, setter)(True)


def zero_through_data(model):
    for param in model.parameters():
        param.grad.data.zero_()


def clear_the_unsharded_head(model):
    if hasattr(model, "unshard"):
        model.unshard()
    model.head.zero_grad()


CLEARINGS = {
    "to none": nn.Module.zero_grad,
    "in place": lambda model: model.zero_grad(set_to_none=False),
    "foreach": lambda model: torch._foreach_zero_([p.grad for p in model.parameters()]),
    "through data": zero_through_data,
    "while unsharded": clear_the_unsharded_head,
    "one layer": lambda model: model.head.zero_grad(),
}


@pytest.mark.parametrize("clearing", CLEARINGS)
@pytest.mark.parametrize("setter", SETTERS)
@on_ranks(4)
def test_clearing_gradients_drops_the_part_that_was_not_synced(setter, clearing):
    twins = Twins(mesh=mesh_2d())

    def run(step):
        unsynced_backward(twins, setter)
        CLEARINGS[clearing](twins.plain), CLEARINGS[clearing](twins.sharded)
        twins.backward(step)

    twins.train(run=run)


@pytest.mark.parametrize("setter", SETTERS)
@on_ranks(4)
def test_units_that_the_last_microbatch_skips(setter):
    twins = Twins(lambda: Net(lambda net, x, rank, step: net.blocks[step % 3](x)), mesh=mesh_2d())
    twins.train(4, lambda step: (unsynced_backward(twins, setter, step + 1), twins.backward(step)))


@on_ranks(4)
def test_skipping_the_all_reduce_adds_no_collectives():
    twins = Twins(mesh=mesh_2d())

    def run(step):
        summary(twins.sharded, reset=True)
        unsynced_backward(twins, "set_requires_all_reduce")
        twins.backward(step)

    twins.train(run=run)
    assert [unit.reductions for unit in summary(twins.sharded)] == [2] * 4


@on_ranks(3)
def test_a_penalty_has_a_backward_of_its_own_between_microbatches():
    twins = Twins()

    def run(step):
        unsynced_backward(twins, SETTERS[0])
        for model in (twins.plain, twins.sharded):
            if step == 1:
                model.zero_grad(set_to_none=False)
            sum(whole(p).square().sum() for p in model.parameters()).backward()
        twins.backward(step)

    twins.train(run=run)


@on_ranks(3)
def test_gradients_are_read_and_the_head_is_exchanged_between_microbatches():
    twins = Twins()
    unsynced_backward(twins, SETTERS[0])
    assert not any(whole(param.grad).any() for param in twins.sharded.parameters())
    heads = []
    for model in (twins.plain, twins.sharded):
        heads.append(model.head)
        torch.manual_seed(1)
        model.head = nn.Linear(WIDTH, 3)
    twins.backward(0)
    twins.assert_same()
    torch.testing.assert_close(whole(heads[1].weight.grad), heads[0].weight.grad)


@on_ranks(2)
def test_a_parameter_is_frozen_between_microbatches():
    twins = Twins()
    unsynced_backward(twins, SETTERS[0])
    for model in (twins.plain, twins.sharded):
        model.blocks[1].requires_grad_(False)
    twins.backward(0)
    twins.assert_same()


@pytest.mark.parametrize("setter", SETTERS)
@on_ranks(4)
def test_nothing_steps_on_an_incomplete_gradient(setter):
    twins = Twins(mesh=mesh_2d())
    model = twins.sharded
    unsynced_backward(twins, setter)
    for action in (
        sgd(model).step,
        shardkit.optim.AdamW(model.parameters()).step,
        lambda: shardkit.optim.clip_grad_norm_(model.parameters(), 1e-3),
        lambda: sgd(model).step(lambda: unsynced_backward(twins, setter)),
    ):
        with pytest.raises(RuntimeError, match="last backward ran without sync"):
            action()
    sgd(model).step(lambda: twins.backward(0))
    sgd(twins.plain).step()
    twins.assert_same()


@pytest.mark.parametrize("edit", ["clip", "replace", "data"])
@on_ranks(3)
def test_scaling_an_incomplete_gradient_is_refused_until_it_is_cleared(edit):
    twins = Twins()
    unsynced_backward(twins, SETTERS[0])
    bias = twins.sharded.head.bias  # The last rank has none of it.
    if edit == "clip":
        nn.utils.clip_grad_norm_(twins.sharded.parameters(), 0.1)
    elif edit == "replace":
        bias.grad = bias.grad / 2
    else:
        bias.grad.data.div_(2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="edited in place"):
            twins.sharded_loss(0).backward()
    twins.train()


@on_ranks(2)
def test_microbatches_that_a_failed_backward_took_are_not_passed_over():
    def route(net, x, rank, step):
        x = net.blocks[0](x)
        if step == 100:
            x.register_hook(lambda grad: 1 / 0)
        return net.blocks[2](net.blocks[1](x))

    twins = Twins(lambda: Net(route))
    unsynced_backward(twins, SETTERS[0])
    with pytest.raises(ZeroDivisionError):
        twins.sharded_loss(100).backward()
    with pytest.raises(RuntimeError, match="incomplete, since a backward failed"):
        twins.sharded_loss(0).backward()
    twins.train()


@on_ranks(3)
def test_unused_parameters_get_zeros_when_asked():
    twins = Twins(lambda: Net(lambda net, x, rank, step: net.blocks[0](x)))
    twins.sharded.set_reduce_scatter_unused_params(True)

    def run(step):
        twins.backward(step)
        for param in twins.plain.blocks[1:].parameters():
            param.grad = torch.zeros_like(param)

    twins.train(run=run)


@on_ranks(2)
def test_settings_that_are_only_accepted_change_no_result():
    twins = Twins()
    model = twins.sharded
    shardkit.fsdp.share_comm_ctx([model, *model.blocks])
    model.set_is_last_backward(False)
    model.set_manual_backward_finalization(True)
    model.set_force_sum_reduction_for_comms(True)
    model.set_post_optim_event(None)
    twins.train()


@on_ranks(3)
def test_finalize_backward_reduces_what_is_pending():
    twins = Twins()
    twins.train(
        run=lambda step: (unsynced_backward(twins, SETTERS[0]), twins.sharded.finalize_backward())
    )


@pytest.mark.parametrize("others", ["copies", "experts"])
@pytest.mark.parametrize("largest", ["all ranks", "the other dimension"])
@on_ranks(4)
def test_clipping_parameters_on_different_meshes(largest, others):
    """Each row of the mesh has a layer: the same with the same gradient, or one of its own."""
    mesh = mesh_2d()
    row = mesh["outer"].get_local_rank()
    torch.manual_seed(0)
    first, second = (
        fully_shard(nn.Linear(WIDTH, 5), mesh=part)
        for part in (mesh["inner"], mesh if largest == "all ranks" else mesh["outer"])
    )
    loss_of(first(batch(0, row if others == "experts" else 0))).backward()
    loss_of(second(batch(1, 0))).backward()
    squares = [sum(whole(p.grad).square().sum() for p in m.parameters()) for m in (first, second)]
    if others == "experts":
        dist.all_reduce(squares[0], group=mesh["outer"].get_group())
    norm = shardkit.optim.clip_grad_norm_([*first.parameters(), *second.parameters()], 1e9)
    torch.testing.assert_close(norm, sum(squares).sqrt())


@on_ranks(3)
def test_hooks_run_once_on_the_sum_of_a_penalty_and_the_ranks_gradients():
    def make():
        net = Net(lambda net, x, rank, step: net.blocks[rank](x))
        net.steps = []
        weight = net.blocks[1].up.weight
        weight.register_hook(lambda grad: grad / grad.norm())
        weight.register_post_accumulate_grad_hook(lambda _, steps=net.steps: steps.append(None))
        return net

    twins = Twins(make)
    main_loss = twins.loss
    twins.loss = lambda model, *args: (
        main_loss(model, *args) + whole(model.blocks[1].up.weight).square().sum()
    )
    twins.train()
    assert len(twins.sharded.steps) == len(twins.plain.steps) == 3


@on_ranks(2)
def test_gradient_hooks_from_before_sharding_see_the_whole_gradient():
    def make():
        net = Net()
        mask = torch.rand(13, WIDTH)
        net.blocks[1].up.weight.register_hook(lambda grad: mask * grad / grad.norm())
        net.head.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad * 3))
        net.handle = net.head.bias.register_hook(torch.zeros_like)
        return net

    twins = Twins(make)
    twins.train()
    twins.plain.handle.remove(), twins.sharded.handle.remove()
    twins.train()


FOREACH_EDITS = {
    "scale each": lambda grads: torch._foreach_mul_(grads, [0.5] * len(grads)),
    "clamp": lambda grads: torch._foreach_clamp_max_(grads, 0.1),
}


@pytest.mark.parametrize("edit", FOREACH_EDITS)
@on_ranks(2)
def test_a_foreach_edit_of_a_gradient_that_is_not_synced_is_refused(edit):
    twins = Twins()
    twins.sharded.set_requires_gradient_sync(False)
    twins.sharded_loss(0).backward()
    FOREACH_EDITS[edit]([param.grad for param in twins.sharded.parameters()])
    with pytest.raises(RuntimeError, match="was edited in place"):
        twins.sharded_loss(1).backward()
