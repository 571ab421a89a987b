"""Muon on shards, against PyTorch's in one process."""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, on_default, on_ranks, pool
from saved_states import assert_same, mesh_of
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from twins import Block, Net, Twins, shard_blocks, whole

from shardkit import checkpoint
from shardkit.fsdp import CPUOffloadPolicy
from shardkit.optim import Muon

# Tall, wide, fewer rows than ranks, two that share a batch, and a stack.
SHAPES = [(13, 7), (7, 29), (2, 9), (11, 11), (11, 11), (5, 6, 10)]


def noise(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device="cpu")


def matrices_of(tensor):
    return list(tensor) if tensor.ndim == 3 else [tensor]


def assert_moved_alike(found, expected, start):
    """Five iterations magnify bfloat16's rounding to a few hundredths of an update."""
    assert (found - expected).norm() <= 0.04 * (expected - start).norm()


def follow_torch(place, shapes=SHAPES, groups=({},), steps=10):
    """With given gradients, so that only the optimizers differ. Shapes take the groups in turn."""
    starts = [noise(shape, i) for i, shape in enumerate(shapes)]
    ours = [nn.Parameter(place(start.clone())) for start in starts]
    theirs = [[nn.Parameter(m.clone()) for m in matrices_of(start)] for start in starts]
    count = len(groups)
    optimizer = Muon([{"params": ours[i::count]} | g for i, g in enumerate(groups)], lr=0.02)
    reference = torch.optim.Muon(
        [{"params": [m for p in theirs[i::count] for m in p]} | g for i, g in enumerate(groups)],
        lr=0.02,
    )
    for step in range(steps):
        for i, shape in enumerate(shapes):
            grad, is_unused = noise(shape, 100 * step + i + 10), step == i + 1
            ours[i].grad = None if is_unused else place(grad.clone())
            for param, part in zip(theirs[i], matrices_of(grad), strict=True):
                param.grad = None if is_unused else part
        optimizer.step()
        reference.step()
    for param, expected, start in zip(ours, theirs, starts, strict=True):
        buffers = matrices_of(whole(optimizer.state[param]["momentum_buffer"]))
        assert_same(buffers, [reference.state[m]["momentum_buffer"] for m in expected], 1e-6)
        found = matrices_of(whole(param).detach().cpu())
        for each in zip(found, expected, matrices_of(start), strict=True):
            assert_moved_alike(*each)
    return optimizer, reference


def placed(*placements, shape=()):
    return lambda t: distribute_tensor(t, mesh_of(*shape), placements, src_data_rank=None)


@pytest.mark.parametrize("dim", [0, 1, -1])
@on_ranks(1, 3)
def test_ten_steps_equal_pytorchs_on_any_shard_dimension(dim):
    follow_torch(lambda t: placed(Shard(dim % t.ndim))(t))


@pytest.mark.parametrize(
    "placements", [(Replicate(), Shard(0)), (Shard(0), Shard(1)), (Replicate(), Replicate())]
)
@on_default(4)
def test_two_dimensional_meshes(placements):
    follow_torch(placed(*placements, shape=(2, 2)))


@on_default(2)
def test_groups_have_their_own_options_and_pytorchs_state_dict():
    groups = [
        {"nesterov": False, "momentum": 0.8, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.0), "weight_decay": 0.5, "lr": 0.05},
    ]
    ours, theirs = follow_torch(placed(Shard(0)), SHAPES[:5], groups)
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert_same(ours.state_dict()["state"], theirs.state_dict()["state"], 1e-6)
    assert copy.deepcopy(ours).step(lambda: 3) == 3


@on_default(2)
def test_plain_parameters_and_several_rounds():
    follow_torch(lambda t: t.to(mesh_of().device_type))
    follow_torch(placed(Shard(0)), [(9, 60_000)] * 5 + [(3, 8, 70_000)], steps=2)


def muon_for(kind):
    return lambda model: kind([p for p in model.parameters() if p.ndim == 2], lr=0.02)


def train_twins(twins):
    twins.tolerance = 1e-2
    twins.train(steps=4, theirs=muon_for(torch.optim.Muon), ours=muon_for(Muon))


@on_ranks(4)
def test_a_hybrid_model_trains_as_the_plain_one_and_its_replicas_stay_equal():
    twins = Twins(mesh=mesh_of(2, 2))
    train_twins(twins)
    mine = twins.sharded.blocks[0].up.weight.to_local().detach()
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine, group=mesh_of(2, 2)["outer"].get_group())
    assert both[0].equal(both[1])


@on_default(4)
def test_with_tensor_parallelism():
    def shard(model):
        for block in model.blocks:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(block, mesh_of(2, 2)["inner"], plan)
        return shard_blocks(model, mesh=mesh_of(2, 2)["outer"])

    twins = Twins(lambda: Net(block=lambda: Block(hidden=12)), shard)
    own_loss = twins.loss
    twins.loss = lambda model, rank, step: own_loss(model, rank // 2, step)
    train_twins(twins)


@on_ranks(2, transports=[DEVICE])
def test_with_offloaded_shards():
    twins = Twins(offload_policy=CPUOffloadPolicy())
    train_twins(twins)


@on_ranks(3, transports=[DEVICE])
def test_each_matrix_is_orthogonalised_once_and_the_host_never_waits():
    params = [nn.Parameter(placed(Shard(0))(noise((8, 8 + i), i))) for i in range(6)]
    optimizer, device = Muon(params, ns_steps=1), importlib.import_module("checking_device")
    for param in params:
        param.grad = torch.ones_like(param)
    device.take_counts()
    optimizer.step()
    counts = device.take_counts()
    assert (counts.launches["bmm"], counts.host_waits) == (2, 0)


def run_until(last, path, first=0):
    twins = Twins()
    optimizer = muon_for(Muon)(twins.sharded)
    state = {"model": twins.sharded, "optimizer": optimizer}
    if first:
        checkpoint.load(state, checkpoint_id=path)
    for step in range(first, last):
        optimizer.zero_grad()
        twins.loss(twins.sharded, 0, step).backward()
        optimizer.step()
    checkpoint.save(state, checkpoint_id=path)


def test_a_run_resumes_on_another_number_of_ranks(tmp_path):
    pool(2).run(run_until, 3, tmp_path / "broken")
    pool(3).run(run_until, 6, tmp_path / "broken", first=3)
    pool(1).run(run_until, 6, tmp_path / "unbroken")
    assert_same(*(checkpoint.read(tmp_path / name) for name in ("broken", "unbroken")), 3e-3)


@on_default(2)
def test_what_cannot_be_stepped_is_refused_and_nothing_changes():
    with pytest.raises(ValueError, match=r"not a parameter of \[2, 2, 3, 3\]"):
        Muon([nn.Parameter(torch.ones(2, 2, 3, 3))])
    with pytest.raises(ValueError, match="Learning rate"):
        Muon([nn.Parameter(torch.ones(2, 2))], lr=-1)
    params = [nn.Parameter(placed(Shard(0))(noise((4, 4), 0))) for _ in range(2)]
    optimizer = Muon(params)
    params[dist.get_rank()].grad = torch.ones_like(params[0])
    with pytest.raises(RuntimeError, match="ranks differ in which parameters have gradients"):
        optimizer.step()
    optimizer.param_groups[0]["ns_steps"] = 100
    with pytest.raises(RuntimeError, match="ns_steps is 100"):
        optimizer.step()
    assert_same(params[0].detach(), noise((4, 4), 0))
