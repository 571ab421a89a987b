"""Writes to weights and to shards while a forward runs."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import device_type, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from twins import WIDTH, Block, Net, Twins, batch, loss_of, shard_blocks, whole

from shardkit.fsdp import MixedPrecisionPolicy, fully_shard


def mask():
    return torch.ones(13, WIDTH).tril()


def in_place(weight):
    with torch.no_grad():
        weight.mul_(mask())


def assigning(weight):
    weight.data = weight.data * mask()


def by_numpy(weight):
    weight.detach().numpy()[...] *= mask().numpy()


WRITES = {
    "in place": in_place,
    "data": lambda weight: weight.data.mul_(mask()),
    "data of a view": lambda weight: weight.t().data.mul_(mask().t()),
    "assigning": assigning,
    "numpy": by_numpy,
}


class Masked(Block):
    write = "data"

    def forward(self, x):
        WRITES[self.write](self.up.weight)
        return super().forward(x)


def masked_twins(write, route=None, **options):
    def make():
        net = Net(route, Masked) if route else Net(block=Masked)
        for block in net.blocks:
            block.write = write
        return net

    twins = Twins(make, **options)
    # A backward for each rank, since the plain model's writes outdate its earlier graphs.
    twins.plain_backward = lambda step: [
        (twins.loss(twins.plain, rank, step) / dist.get_world_size()).backward()
        for rank in range(dist.get_world_size())
    ]
    return twins


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("write", WRITES)
@on_ranks(3)
def test_a_layer_masks_its_weight(write, reshard):
    masked_twins(write, reshard_after_forward=reshard).train()


@on_ranks(2)
def test_a_mask_that_changes_nothing_on_kept_weights():
    twins = masked_twins("data")
    twins.sharded.set_reshard_after_backward(False)
    twins.train(6, lambda step: (twins.backward(step), twins.backward(step + 9)))


@on_ranks(4)
def test_a_write_by_some_ranks_under_recomputation_on_a_hybrid_mesh():
    def route(net, x, rank, step):
        return checkpoint(net.blocks[rank % 3], x, use_reentrant=False)

    masked_twins(
        "data", route, mesh=init_device_mesh(device_type(), (2, 2), mesh_dim_names=("r", "s"))
    ).train()


@on_ranks(2)
def test_a_second_call_sees_the_first_ones_write():
    class Counting(nn.Linear):
        def forward(self, x):
            self.bias.data.add_(1)
            return super().forward(x)

    twins = Twins(
        lambda: Net(lambda net, x, *_: net.blocks[0](net.blocks[0](x)), lambda: Counting(7, 7))
    )
    for _ in range(3):
        torch.testing.assert_close(twins.sharded(batch(0, 0)), twins.plain(batch(0, 0)))
    twins.assert_same()


@on_ranks(3)
def test_ranks_write_different_rows_and_the_others_are_not_rounded():
    torch.manual_seed(0)
    model = nn.Embedding(10, 4, max_norm=0.1)
    before = model.weight.detach().clone()
    fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model(torch.tensor([0, 9 - dist.get_rank()]))
    after = model.state_dict()["weight"].full_tensor()
    assert after[[0, 7, 8, 9]].norm(dim=1).max() < 0.102
    assert torch.equal(after[1:7], before[1:7])


@on_ranks(3)
def test_ranks_that_write_different_values_to_one_element_are_refused():
    def route(net, x, rank, step):
        if step == 9:
            net.head.bias.data.fill_(rank)
        return net.blocks[0](x)

    twins = Twins(lambda: Net(route))
    with pytest.raises(RuntimeError, match=r'different values to one element of "head.bias"'):
        twins.sharded_loss(9)
    twins.train()


@on_ranks(2)
def test_a_write_between_unshard_and_reshard():
    twins = Twins()
    twins.sharded.unshard()
    for model in (twins.plain, twins.sharded):
        model.head.weight.data.mul_(3)
    twins.sharded.reshard()
    twins.train()

    twins.sharded.unshard()
    if dist.get_rank() == 0:
        twins.sharded.head.weight.data.mul_(3)
    with pytest.raises(
        RuntimeError, match=r'different writes to "head.weight" of unit "Net" while'
    ):
        twins.sharded_loss(0)


@on_ranks(2)
def test_giving_a_gathered_weight_another_shape_is_refused():
    def route(net, x, rank, step):
        if step == 9:
            net.head.bias.data = torch.zeros(1)
        return x

    twins = Twins(lambda: Net(route))
    with pytest.raises(RuntimeError, match=r'"head.bias" of unit "Net" was given another shape'):
        twins.sharded_loss(9)
    twins.train()


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def assign_average(teacher, student):
    teacher.data = (teacher.data + student.data) / 2


UPDATES = {
    "in place": lambda teacher, student: teacher.lerp_(student, 0.5),
    "data": lambda teacher, student: teacher.data.lerp_(student.data, 0.5),
    "assigning": assign_average,
    "to_local": lambda teacher, student: local(teacher).lerp_(local(student), 0.5),
    "foreach": lambda teacher, student: torch._foreach_lerp_([teacher], [student], 0.5),
    "held alias": lambda teacher, student: teacher.alias.lerp_(local(student), 0.5),
}


@pytest.mark.parametrize("update", UPDATES)
@on_ranks(3)
def test_a_teacher_is_updated_inside_forward(update):
    def route(net, x, rank, step):
        student, teacher, _ = net.blocks
        before = teacher(x) if step == 3 else x
        time.sleep(0.002 * dist.get_rank())
        with torch.no_grad():
            for pair in zip(teacher.parameters(), student.parameters(), strict=True):
                if step != 0:
                    UPDATES[update](*pair)
        return student(x) - teacher(x) + before

    twins = Twins(lambda: Net(route))
    for model in (twins.plain, twins.sharded):
        for param in model.blocks[1].requires_grad_(False).parameters():
            param.alias = local(param.detach()) if update == "held alias" else None
    for step in (0, 0, 1, 2, 3, 0, 4):
        outputs = [model(batch(0, step), 0, step) for model in (twins.plain, twins.sharded)]
        torch.testing.assert_close(*outputs)
        for output in outputs:
            loss_of(output).backward()
    twins.assert_same()


@on_ranks(3)
def test_reading_uneven_shards_inside_forward_is_no_write():
    def route(net, x, rank, step):
        return net.blocks[1](x * whole(net.blocks[1].up.weight).detach().mean())

    Twins(lambda: Net(route)).train()


@on_ranks(2)
def test_a_write_to_a_shard_on_only_some_ranks_is_refused():
    def route(net, x, rank, step):
        if rank == 1:
            with torch.no_grad():
                net.blocks[1].up.weight.to_local().mul_(2)
        return net.blocks[1](x)

    model = shard_blocks(Net(route))
    model(batch(0, 0))
    with pytest.raises(RuntimeError, match=r'some ranks wrote to their shards of unit "blocks.1"'):
        model(batch(0, 0), dist.get_rank())
    assert whole(model(batch(0, 0))).isfinite().all()


def fail(*_):
    raise ZeroDivisionError


@pytest.mark.parametrize("failure", ["forward", "backward"])
@pytest.mark.parametrize("first", ["the write", "the failure"])
@on_ranks(2)
def test_a_write_between_passes_outlives_another_models_failure(first, failure):
    twins, other = Twins(), shard_blocks(Net())
    if failure == "forward":
        other.head.register_forward_hook(fail)
    twins.sharded.blocks[0].unshard()

    def write():
        for model in (twins.plain, twins.sharded):
            model.blocks[0].up.weight.data.mul_(2)

    def fail_a_pass():
        x = batch(0, 0).requires_grad_()
        x.register_hook(fail)
        with pytest.raises(ZeroDivisionError):
            loss_of(other(x)).backward()

    for action in (write, fail_a_pass) if first == "the write" else (fail_a_pass, write):
        action()
    twins.sharded.blocks[0].reshard()
    twins.train()


@on_ranks(2)
def test_a_write_in_a_direct_call_that_raises_is_undone():
    def write_and_fail(module, *_):
        module.weight.data.zero_()
        fail()

    twins = Twins()
    head = twins.sharded.head
    with head.register_forward_pre_hook(write_and_fail), pytest.raises(ZeroDivisionError):
        head(batch(0, 0))
    twins.train()
