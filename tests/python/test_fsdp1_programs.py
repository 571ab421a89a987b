"""What programs for FSDP1 call beside the wrapper's constructor and its state dicts."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_default
from saved_states import adamw, assert_go_on_alike, assert_same, mesh_of, train, whole
from shardkit.fsdp.sharded_grad_scaler import ShardedGradScaler
from twins import Net, Twins, sgd

from shardkit.fsdp import FullyShardedDataParallel as FSDP
from shardkit.fsdp import MixedPrecision, OptimStateKeyType

ROUND_TRIPS = {
    "full": lambda old, model, optimizer: FSDP.shard_full_optim_state_dict(
        FSDP.full_optim_state_dict(*old, rank0_only=False), model
    ),
    "scattered": lambda old, model, optimizer: FSDP.scatter_full_optim_state_dict(
        FSDP.full_optim_state_dict(*old) or None, model, optim=optimizer
    ),
    "sharded": lambda old, model, optimizer: FSDP.flatten_sharded_optim_state_dict(
        FSDP.sharded_optim_state_dict(*old), model, optimizer
    ),
}


@pytest.mark.parametrize("way", ROUND_TRIPS)
@on_default(3)
def test_the_older_optimizer_methods_resume_a_run(way):
    old, (model, optimizer) = adamw("fsdp1", seed=0), adamw("fsdp1", seed=1, lr=0.5)
    train(*old, range(3))
    model.load_state_dict(old[0].state_dict())
    optimizer.load_state_dict(ROUND_TRIPS[way](old, model, optimizer))
    assert_go_on_alike(old, (model, optimizer))


@on_default(2)
def test_rekeying_gives_the_plain_optimizers_state_and_back():
    sharded, plain = adamw("fsdp1", seed=0), adamw("plain", seed=0)
    for run in (sharded, plain):
        train(*run, range(2))
    by_name = FSDP.full_optim_state_dict(*sharded, rank0_only=False)
    by_position = FSDP.rekey_optim_state_dict(by_name, OptimStateKeyType.PARAM_ID, sharded[0])
    assert_same(by_position, plain[1].state_dict(), 1e-6)
    again = FSDP.rekey_optim_state_dict(by_position, OptimStateKeyType.PARAM_NAME, plain[0])
    assert_same(again, by_name)


@on_default(3)
def test_with_use_orig_params_an_optimizer_may_be_made_first():
    made = []

    def shard(model):
        made.append(sgd(model))
        model.blocks[0] = FSDP(model.blocks[0], use_orig_params=True)
        return FSDP(model, use_orig_params=True)

    twins = Twins(shard=shard)
    twins.train(ours=lambda model: made[0])
    assert twins.sharded.check_is_root()
    assert not twins.sharded.blocks[0].check_is_root()


@on_default(3)
def test_the_scaler_skips_a_step_on_all_ranks_if_one_shard_overflows():
    twins, scaler = Twins(shard=FSDP), ShardedGradScaler("cpu", init_scale=1024)
    ours, theirs = sgd(twins.sharded), sgd(twins.plain)
    for step in range(3):
        ours.zero_grad(), theirs.zero_grad()
        scaler.scale(twins.sharded_loss(step)).backward()
        if step == 1 and dist.get_rank() == 2:
            twins.sharded.blocks[0].up.bias.grad.to_local()[0] = torch.inf
        scaler.step(ours)
        scaler.update()
        if step != 1:
            twins.plain_backward(step)
            theirs.step()
    assert scaler.get_scale() == 512
    twins.assert_same()


@on_default(4)
def test_full_shard_on_a_2d_mesh_takes_its_first_dimension():
    twins = Twins(shard=lambda model: FSDP(model, device_mesh=mesh_of(2, 2)))
    twins.sharded_loss(0).backward()
    column = (dist.get_rank() % 2, dist.get_rank() % 2 + 2)
    (sum(twins.loss(twins.plain, rank, 0) for rank in column) / 2).backward()
    twins.assert_same()


@on_default(2)
def test_accelerates_cast_of_the_flat_parameters_reaches_the_shards():
    precision = MixedPrecision(torch.bfloat16, torch.float32)
    twins = Twins(lambda: Net().bfloat16(), lambda model: FSDP(model, mixed_precision=precision))
    flat = twins.sharded._flat_param
    assert (twins.sharded._has_params, flat.dtype) == (True, torch.bfloat16)
    flat.data = flat.data.to(torch.float32)
    twins.sharded_loss(0).backward()
    assert_same(
        whole(list(twins.sharded.parameters())), whole(list(twins.plain.float().parameters()))
    )
    assert {p.grad.to_local().dtype for p in twins.sharded.parameters()} == {torch.float32}
