"""A unit's parameters on other meshes or in other dtypes, and units beside replicated modules."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from ranks import on_default, on_ranks
from saved_states import assert_same, mesh_of
from torch import nn
from torch.distributed._composable import replicate as replicate_with_ddp
from torch.distributed.fsdp._fully_shard import _fsdp_common
from twins import WIDTH, Block, Net, Twins, batch, loss_of, shard_blocks

from shardkit import checkpoint
from shardkit.fsdp import MixedPrecisionPolicy, fully_shard, summary
from shardkit.fsdp._fully_shard import replicate

needs_placement_results = pytest.mark.skipif(
    not hasattr(_fsdp_common, "ShardPlacementResult"), reason="this torch has none"
)


def shard_on_two_meshes(model, shard=fully_shard):
    """Weights lie on the hybrid mesh and biases on the flat one, so each layer has both."""
    hybrid = _fsdp_common.HSDPMeshInfo(mesh_of(2, 2), shard_mesh_dim=1, replicate_mesh_dim=0)

    def place(param):
        return _fsdp_common.ShardPlacementResult(None, hybrid) if param.ndim == 2 else None

    return shard_blocks(model, shard, mesh=mesh_of(), shard_placement_fn=place)


@needs_placement_results
@on_ranks(4)
def test_placement_results_train_as_the_plain_model_and_lie_as_under_fsdp2():
    twins = Twins(shard=shard_on_two_meshes)
    theirs = shard_on_two_meshes(Net(), torch_fsdp.fully_shard)
    for a, b in zip(twins.sharded.parameters(), theirs.parameters(), strict=True):
        assert (a.device_mesh, a.placements) == (b.device_mesh, b.placements)
    assert [isinstance(m, torch_fsdp.FSDPModule) for m in twins.sharded.modules()] == [
        isinstance(m, torch_fsdp.FSDPModule) for m in theirs.modules()
    ]

    def accumulate(step):
        for sync in (False, True):
            twins.sharded.set_requires_gradient_sync(sync)
            twins.backward(2 * step + sync)

    twins.train(run=accumulate)
    assert len(summary(twins.sharded)) == 8
    twins.plain, twins.sharded = copy.deepcopy(twins.plain), copy.deepcopy(twins.sharded)
    twins.train()


def skip_by_rank(net, x, rank, step):
    for index, block in enumerate(net.blocks):
        x = x if (index + step) % 4 == rank else block(x)
    return x


@needs_placement_results
@on_ranks(4)
def test_experts_on_some_of_the_ranks_share_the_pass_of_the_rest():
    """In passes of their own, every rank would have to call them, and none would start early."""
    info = _fsdp_common.FSDPMeshInfo(mesh_of(2, 2)["inner"], shard_mesh_dim=0)

    def place(param):
        return _fsdp_common.ShardPlacementResult(None, info) if param.shape == (13, WIDTH) else None

    twins = Twins(lambda: Net(skip_by_rank), mesh=mesh_of(), shard_placement_fn=place)
    pair = dist.get_process_group_ranks(info.mesh.get_group())
    for step in range(3):
        twins.sharded.zero_grad()
        twins.sharded_loss(step).backward()
        for name, param in twins.sharded.named_parameters():
            ranks = pair if name.endswith("up.weight") else range(4)
            loss = sum(twins.loss(twins.plain, rank, step) for rank in ranks) / len(ranks)
            (expected,) = torch.autograd.grad(loss, twins.plain.get_parameter(name))
            assert_same(param.grad, expected, 1e-5)


@needs_placement_results
@on_default(4)
def test_a_units_methods_and_a_load_reach_its_parameters_on_another_mesh(tmp_path):
    twins = Twins(shard=shard_on_two_meshes)
    checkpoint.save({"model": twins.sharded}, checkpoint_id=tmp_path)
    with torch.device("meta"):
        model = shard_on_two_meshes(Net())
    checkpoint.load({"model": model}, checkpoint_id=tmp_path)
    model.unshard()
    assert torch.equal(model.head.weight, twins.plain.head.weight)
    model.reshard()
    for module in (model, *model.blocks):
        module.set_gradient_divide_factor(1)
    twins.loss(model, dist.get_rank(), 0).backward()
    twins.plain_backward(0)
    summed = [4 * p.grad for p in twins.plain.parameters()]
    assert_same([p.grad for p in model.parameters()], summed, 1e-5)


@pytest.mark.skipif(
    not hasattr(MixedPrecisionPolicy, "param_dtype_override_fn"), reason="this torch has none"
)
@on_ranks(3)
def test_parameters_that_keep_their_dtype_do_so_as_under_fsdp2():
    class Gated(Block):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.rand(WIDTH, 1, 1))

        def forward(self, x):
            assert (self.gate.dtype, self.up.weight.dtype) == (torch.float32, torch.bfloat16)
            return (super().forward(x) * self.gate.flatten()).bfloat16()

    policy = MixedPrecisionPolicy(
        torch.bfloat16,
        torch.float32,
        param_dtype_override_fn=lambda p: p.dtype if p.ndim == 3 else None,
    )
    grads = []
    for shard in (torch_fsdp.fully_shard, fully_shard):
        model = Twins(
            lambda: Net(block=Gated),
            lambda m, shard=shard: shard_blocks(m, shard, mp_policy=policy),
        ).sharded
        loss_of(model(batch(dist.get_rank(), 0))).backward()
        grads.append([p.grad for p in model.parameters()])
    assert_same(*grads, 1e-6)


@on_default(4)
def test_spmd_types_annotations_give_fsdp2s_shards_and_gradients():
    spmd = pytest.importorskip("spmd_types")
    mesh = mesh_of(2, 2)
    inner = spmd.MeshAxis.of(mesh.get_group("inner"))
    outer = spmd.MeshAxis.of(mesh.get_group("outer"))
    results = []
    for shard in (torch_fsdp.fully_shard, fully_shard):
        torch.manual_seed(0)
        model = Block(4, 6)
        # A shard of a larger weight, one whose gradients are partial sums, and two with whole ones.
        for param, kind in zip(
            model.parameters(), (spmd.S(0), spmd.R, spmd.I, spmd.I), strict=True
        ):
            spmd.assert_type(param, {outer: spmd.R, inner: kind})
        shard(model, mesh=mesh, dp_mesh_dims=torch_fsdp.DataParallelMeshDims(shard="outer"))
        model.up.register_forward_pre_hook(lambda m, _: results.append(type(m.weight)))
        loss_of(model(batch(dist.get_rank(), 0, width=4))).backward()
        results.append([(p.shape, p.placements, p.grad.to_local()) for p in model.parameters()])
    assert_same(results[2:], results[:2], 1e-6)


@pytest.mark.parametrize("around", [replicate, replicate_with_ddp])
@on_default(3)
def test_replicate_around_sharded_blocks(around):
    def shard(model):
        for block in model.blocks:
            fully_shard(block)
        return around(model)

    twins = Twins(shard=shard)
    twins.train()
    assert all(block.up.weight.placements[0].is_shard() for block in twins.sharded.blocks)


@pytest.mark.parametrize(("operation", "factor"), [(dist.ReduceOp.SUM, 3), (dist.ReduceOp.AVG, 1)])
@on_default(3)
def test_an_added_parameters_gradient_may_be_reduced_by_hand_as_under_fsdp2(operation, factor):
    twins = Twins()
    for model in (twins.plain, twins.sharded):
        torch.manual_seed(1)
        model.head = nn.Linear(WIDTH, 2)
    weight = twins.sharded.head.weight
    twins.backward(0)
    dist.all_reduce(weight.grad, operation)
    assert_same(twins.sharded.head.weight.grad, factor * twins.plain.head.weight.grad, 1e-5)
    with pytest.raises(NotImplementedError, match="takes a sum"):
        dist.all_reduce(weight.grad, dist.ReduceOp.PRODUCT)
