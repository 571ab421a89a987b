"""Nothing trains on values that nobody chose."""

import pytest
import torch
import torch.distributed as dist
from ranks import device_type, on_default, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from twins import Net, Twins, batch, shard_blocks, whole

from shardkit.fsdp import fully_shard


def on_meta(make=Net, **options):
    with torch.device("meta"):
        return shard_blocks(make(), **options)


def with_buffers():
    model = Net()
    for name in ("forgotten", "filled", "assigned", "through_data"):
        model.blocks[1].up.register_buffer(name, torch.ones(3), persistent=False)
    return model


@on_ranks(2)
def test_a_buffer_left_unset_after_meta_construction():
    twins = Twins()
    twins.sharded = model = on_meta(with_buffers)
    with pytest.raises(RuntimeError, match="on the meta device"):
        model(batch(0, 0))
    model.to_empty(device=device_type()).double().float()
    model.load_state_dict(twins.plain.state_dict())
    layer = model.blocks[1].up
    layer.filled.fill_(1)
    layer.assigned = torch.ones(3)
    layer.through_data.data.zero_()
    if dist.get_rank() == 0:
        layer.forgotten.zero_()
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"1: 'up.forgotten' of unit 'blocks.1' was built"):
            model(batch(0, 0))
    layer.forgotten.zero_()
    twins.train()


@on_default(3)
def test_what_a_partial_load_left_unset():
    def make():
        return Net(block=lambda: nn.BatchNorm1d(7))

    for missing in ("head.bias", "blocks.2.running_var"):
        model = on_meta(make)
        for part in (model.head, model.blocks):  # The first is no unit, but a module inside one.
            part.to_empty(device=device_type())
        state = {key: value for key, value in make().state_dict().items() if key != missing}
        model.load_state_dict(state, strict=False)
        with pytest.raises(
            RuntimeError, match=missing.split(".")[-1] + "' of unit .* not been set"
        ):
            model(batch(0, 0))


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_default(4)
def test_one_seed_gives_the_plain_models_values(shape):
    mesh = init_device_mesh(
        device_type(), shape, mesh_dim_names=("replicate", "shard")[-len(shape) :]
    )
    twins = Twins()
    twins.sharded = on_meta(mesh=mesh).to_empty(device=device_type())
    after = []
    for model in (twins.plain, twins.sharded):
        torch.manual_seed(3)
        model.apply(lambda m: m.reset_parameters() if isinstance(m, nn.Linear) else None)
        nn.init.trunc_normal_(model.blocks[0].up.weight, std=0.1)
        model.blocks[1].up.bias.data.normal_()
        model.head.weight.data.add_(torch.randn_like(model.head.weight))
        after.append(torch.rand(()))
    assert after[0] == after[1]
    twins.train()


@on_ranks(2)
def test_local_shards_that_drew_the_same_numbers_are_refused():
    def build(seed):
        with torch.device("meta"):
            model = fully_shard(nn.Linear(7, 9, bias=False))
        torch.manual_seed(seed)
        nn.init.uniform_(model.to_empty(device=device_type()).weight.to_local())
        return model

    with pytest.raises(RuntimeError, match=r'same random numbers into their shards of "weight"'):
        build(5)(batch(0, 0))
    model = build(dist.get_rank())
    torch.testing.assert_close(model(batch(0, 0)), batch(0, 0) @ whole(model.weight).T)


@on_default(2)
def test_rows_that_repeat_by_design_are_not_refused():
    model = nn.Linear(7, 8, bias=False)
    model.weight.data = torch.linspace(0, 1, 28).view(4, 7).repeat(2, 1)
    fully_shard(model)(torch.randn(2, 7)).sum().backward()
    assert model.weight.grad is not None
