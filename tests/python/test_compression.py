"""int8 collectives, against a rounding written here and the plain model's gradients."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import DEVICE, on_default, on_ranks
from saved_states import assert_same, mesh_of
from torch import nn
from torch.distributed.tensor import Shard
from twins import Block, Net, Twins, batch, whole

from shardkit import checkpoint
from shardkit.fsdp import (
    Compression,
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
    summary,
)

WEIGHTS, GRADIENTS = Compression(weights=torch.int8), Compression(gradients=torch.int8)
BOTH = Compression(torch.int8, torch.int8)


class Probe(nn.Module):
    """Returns the weights that it computes with. Their gradients are its arguments."""

    SHAPES = ((37, 29), (2, 1031), (1031,), (5, 3), (9, 4, 64))

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(s) * 10**-i for i, s in enumerate(self.SHAPES))

    def forward(self):
        return [weight * 1 for weight in self.weights]


def gradients_of(rank):
    generator = torch.Generator().manual_seed(rank)
    return [
        torch.randn(shape, generator=generator, device="cpu") * 100**-i
        for i, shape in enumerate(Probe.SHAPES)
    ]


def backward(model, gradients):
    outputs = model()
    torch.autograd.backward(outputs, [g.to(o) for g, o in zip(gradients, outputs, strict=True)])


def mean_gradients():
    each = [gradients_of(rank) for rank in range(dist.get_world_size())]
    return [torch.stack(same).mean(0) for same in zip(*each, strict=True)]


def rounded(weight, dim, shards):
    """Each shard in blocks of 256. Vectors and tiny shards stay exact."""
    pieces = weight.chunk(shards, dim)
    if weight.ndim < 2 or pieces[0].numel() < 256:
        return weight

    def one(piece):
        blocks = F.pad(piece.flatten().float(), (0, -piece.numel() % 256)).view(-1, 256)
        scales = blocks.abs().amax(1, keepdim=True) / 127
        return ((blocks / scales).round() * scales).flatten()[: piece.numel()].view(piece.shape)

    return torch.cat([*map(one, pieces)], dim).to(weight.dtype)


def by_columns(param):
    return Shard(param.ndim - 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [0, -1])
@on_ranks(3)
def test_all_ranks_compute_with_the_same_rounded_weights(dim, dtype):
    model = fully_shard(
        Probe(),
        compression=WEIGHTS,
        shard_placement_fn=by_columns if dim else None,
        mp_policy=MixedPrecisionPolicy(dtype),
    )
    for found, weight in zip(model(), Probe().weights, strict=True):
        expected = rounded(weight.detach().to(dtype), dim, 3)
        # A value that lies just between two codes may go either way.
        assert ((found - expected).abs() > 1e-6 * expected.abs()).float().mean() < 0.02
        assert (found - weight).abs().max() <= weight.abs().max() / 100
        assert not found.equal(weight.to(dtype)) or expected.equal(found)
        first = found.detach().clone()
        dist.broadcast(first, 0)
        assert first.equal(found)


@pytest.mark.parametrize("place", [None, by_columns])
@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 1)])
@on_ranks(4)
def test_gradients_are_off_by_rounding_alone_and_without_bias(shape, place):
    model = fully_shard(
        Probe(), mesh=mesh_of(*shape), compression=GRADIENTS, shard_placement_fn=place
    )
    expected, generator = mean_gradients(), torch.get_rng_state()

    def errors_after(more, total):
        for _ in range(more):
            backward(model, gradients_of(dist.get_rank()))
        found = [whole(p.grad).cpu() / total for p in model.parameters()]
        return torch.stack(
            [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
        )

    once, averaged = errors_after(1, 1), errors_after(24, 25)
    lossy, exact = [0, 1, 4], [2, 3]
    assert (once[lossy] > 1e-3).all() and (once[lossy] < 0.03).all(), once
    assert (averaged[lossy] < once[lossy] / 3).all(), averaged
    assert (once[exact] < 1e-6).all()
    assert torch.get_rng_state().equal(generator)
    if len(shape) == 2:
        mine = next(model.parameters()).grad.to_local()
        first = mine.clone()
        dist.broadcast(first, group=mesh_of(*shape)["outer"].get_group(), group_src=0)
        assert first.equal(mine)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@on_ranks(2)
def test_a_gradient_that_is_not_finite_arrives_so(shape, value):
    model = fully_shard(Probe(), mesh=mesh_of(*shape), compression=BOTH)
    gradients = gradients_of(dist.get_rank())
    gradients[1].zero_()
    if dist.get_rank() == 1:
        gradients[0][0, 3] = value
    backward(model, gradients)
    found = [whole(p.grad) for p in model.parameters()]
    assert [bool(g.isfinite().all()) for g in found] == [False, True, True, True, True]
    assert not found[0][0, 3].isfinite() and not found[1].any()


def wide_net():
    return Net(block=lambda: Block(hidden=307))


def assert_close_to_plain(twins):
    for ours, theirs in zip(twins.sharded.parameters(), twins.plain.parameters(), strict=True):
        assert (whole(ours.grad).cpu() - theirs.grad.cpu()).norm() < 0.05 * theirs.grad.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"reshard_after_forward": False},
        {"reshard_after_forward": 2, "mesh": (4,)},
        {"offload_policy": CPUOffloadPolicy()},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
    ],
    ids=lambda options: repr(options)[2:26],
)
@on_ranks(4)
def test_a_model_follows_the_plain_one_with_accumulation(options):
    if "offload_policy" in options and mesh_of().device_type == "cpu":
        options = {}
    mesh = mesh_of(*options.get("mesh", (2, 2)))
    twins = Twins(wide_net, compression=BOTH, **options | {"mesh": mesh})
    twins.tolerance = 5e-2

    def accumulate(step):
        for i, (sync, all_reduce) in enumerate([(False, True), (True, False), (True, True)]):
            twins.sharded.set_requires_gradient_sync(sync)
            if sync:
                twins.sharded.set_requires_all_reduce(all_reduce)
            twins.backward(3 * step + i)
        if step == 0:
            assert_close_to_plain(twins)

    twins.train(2, accumulate, lambda model: torch.optim.SGD(model.parameters(), lr=0.01))


@on_ranks(2)
def test_compiled():
    twins = Twins(wide_net, compression=BOTH)
    x = batch(0, 0)
    with torch.no_grad():
        eager = twins.sharded(x)
        assert not eager.allclose(twins.plain(x), atol=1e-5)
    twins.sharded.compile(backend="aot_eager", fullgraph=True)
    assert_same(twins.sharded(x).detach(), eager, 1e-6)
    twins.backward(0)
    assert_close_to_plain(twins)


@on_ranks(2)
def test_checkpoints_and_summoned_weights_are_exact(tmp_path):
    model, plain = fully_shard(Probe(), compression=BOTH), Probe()
    backward(model, gradients_of(0))
    model()
    checkpoint.save({"model": model}, checkpoint_id=tmp_path)
    assert_same(dict(checkpoint.read(tmp_path)["model"]), dict(plain.state_dict()))
    with FullyShardedDataParallel.summon_full_params(model):
        assert model.weights[0].equal(plain.weights[0])
        model.weights[0].data.mul_(2)
    assert whole(model.state_dict()["weights.0"]).equal(2 * plain.weights[0])


@on_ranks(2)
def test_a_write_to_a_rounded_weight_is_refused_and_leaves_the_shard_exact():
    model, plain = fully_shard(Probe(), compression=WEIGHTS), Probe()

    def double(module, _):
        module.weights[0].data.mul_(2)

    hook = model.register_forward_pre_hook(double)
    with pytest.raises(RuntimeError, match=r"weights\.0.* gathered with compression"):
        model()
    hook.remove()
    model.unshard()
    model.weights[0].data.mul_(2)
    with pytest.raises(RuntimeError, match="gathered with compression"):
        model.reshard()
    model.reshard()
    backward(model, gradients_of(0))
    assert whole(model.state_dict()["weights.0"]).equal(plain.weights[0])


@on_ranks(2, transports=["c10d", DEVICE])
def test_kept_weights_are_not_gathered_again_and_a_quarter_of_the_bytes_travel():
    costs = []
    for compression in (None, BOTH):
        model = fully_shard(nn.Linear(512, 512), compression=compression)
        model.set_reshard_after_backward(False)
        for _ in range(3):
            model(torch.ones(512)).sum().backward()
        costs += summary(model)
    exact, lossy = costs
    assert lossy.gathers == exact.gathers
    assert lossy.bytes_gathered < 0.26 * exact.bytes_gathered
    assert lossy.bytes_reduced < 0.26 * exact.bytes_reduced


@on_default(2)
def test_what_it_cannot_serve_is_refused_by_name():
    with pytest.raises(ValueError, match=r"gradients is torch\.float16"):
        Compression(gradients=torch.float16)
    with pytest.raises(TypeError, match="must be a Compression"):
        fully_shard(Probe(), compression=torch.int8)
    model = Probe().double()
    with pytest.raises(RuntimeError, match="not float64"):
        fully_shard(model, compression=BOTH)
    assert model.weights[0].shape == Probe.SHAPES[0] and type(model.weights[0]) is nn.Parameter
    with pytest.raises(RuntimeError, match="Compression"):
        fully_shard(Probe(), compression=BOTH if dist.get_rank() else WEIGHTS)
    model = fully_shard(Probe(), compression=BOTH)
    model.set_all_reduce_hook(lambda _: None)
    with pytest.raises(RuntimeError, match="cannot serve a custom collective or a"):
        model()
