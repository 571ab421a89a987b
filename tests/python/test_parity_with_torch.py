"""Each script runs under torch.distributed.fsdp and shardkit.fsdp, for the same losses."""

import functools
import importlib
import inspect
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import twins
from ranks import device_type, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from twins import loss_of, shard_blocks, whole

import shardkit.fsdp
from shardkit import _mesh

# FSDP2 needs even shards on other dimensions than the first.
Block = functools.partial(twins.Block, 8, 12)
Net = functools.partial(twins.Net, block=Block, width=8)
mesh_2d = functools.cache(
    lambda *names: init_device_mesh(device_type(), (2, 2), mesh_dim_names=names)
)


def train(model, optimizer=None, before_micro=None, after_backward=None, rank=None, feed=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3)
    losses = []
    for step in range(4):
        optimizer.zero_grad()
        for micro in range(2 if before_micro else 1):
            with (before_micro and before_micro(micro == 1)) or nullcontext():
                x = twins.batch(dist.get_rank() if rank is None else rank, 2 * step + micro, 8)
                loss = loss_of((feed or model)(x))
                loss.backward()
        if after_backward:
            losses.append(whole(after_backward()).item())
        optimizer.step()
        losses.append(loss.item())
    return losses


def placements(model):
    return [repr(getattr(p, "placements", None)) for p in model.parameters()]


def with_options(make_options):
    def script(fsdp):
        model = shard_blocks(Net(), fsdp.fully_shard, **make_options(fsdp))
        return placements(model), train(model)

    return script


def lists(fsdp):
    model = Net()
    fsdp.fully_shard(list(model.blocks[:2]))
    return train(fsdp.fully_shard(model))


def ignored(fsdp):
    model = Net()
    shard_blocks(
        model, fsdp.fully_shard, ignored_params={model.head.bias, model.blocks[0].up.weight}
    )
    return placements(model), train(model)


def meta(fsdp):
    with torch.device("meta"):
        model = shard_blocks(Net(), fsdp.fully_shard, mesh=mesh_2d("replicate", "shard"))
    model.to_empty(device=device_type())
    for index, param in enumerate(model.parameters()):
        nn.init.constant_(param, 0.02 * (index - 5))
    return train(model)


def tensor_parallel(fsdp):
    mesh = mesh_2d("dp", "tp")
    model = Net()
    for block in model.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    shard_blocks(model, fsdp.fully_shard, mesh=mesh["dp"])
    losses = train(model, rank=mesh["dp"].get_local_rank())
    return placements(model), losses, [whole(p).tolist() for p in model.blocks[0].parameters()]


def spmd_mesh(fsdp):
    mesh = mesh_2d("dp", "tp")
    model = distribute_module(Net(), mesh)
    shard_blocks(model, fsdp.fully_shard, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims("dp"))

    def feed(x):
        return model(DTensor.from_local(x[:3], mesh, [Shard(0), Replicate()])).to_local()

    return placements(model), train(model, rank=mesh["dp"].get_local_rank(), feed=feed)


def with_setter(name):
    def script(fsdp):
        model = shard_blocks(Net(), fsdp.fully_shard, mesh=mesh_2d("replicate", "shard"))
        return train(model, before_micro=getattr(model, name))

    return script


def tuned(fsdp):
    model = shard_blocks(Net(), fsdp.fully_shard)
    model.set_modules_to_forward_prefetch(list(model.blocks[:2]))
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[1]])
    for module in (model, *model.blocks):
        module.set_force_sum_reduction_for_comms(True)
        module.set_gradient_divide_factor(16.0)
    return train(model, before_micro=lambda last: model.unshard(async_op=True).wait())


def unshard_and_reshard(fsdp):
    model = shard_blocks(Net(), fsdp.fully_shard)
    train(model)
    model.blocks[0].unshard()
    seen = model.blocks[0].up.weight.tolist(), placements(model)
    model.blocks[0].reshard()
    return seen, placements(model), isinstance(model, fsdp.FSDPModule), type(model).__name__


def stock_clipping(fsdp):
    model = shard_blocks(Net(), fsdp.fully_shard)
    return train(model, after_backward=lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.1))


def fsdp1(make_options=lambda fsdp: {}, use=train):
    def script(fsdp):
        policy = importlib.import_module(f"{fsdp.__name__}.wrap").ModuleWrapPolicy({twins.Block})
        options = {
            "auto_wrap_policy": policy,
            "device_id": torch.device(device_type(), 0 if device_type() != "cpu" else None),
        } | make_options(fsdp)
        return use(fsdp.FullyShardedDataParallel(options.pop("module", None) or Net(), **options))

    return script


def strategy(name):
    def options(fsdp):
        mesh = {"device_mesh": mesh_2d("replicate", "shard")} if "HYBRID" in name else {}
        return {"sharding_strategy": fsdp.ShardingStrategy[name]} | mesh

    return fsdp1(options)


def by_size(fsdp):
    wrap = importlib.import_module(f"{fsdp.__name__}.wrap")
    return {
        "auto_wrap_policy": functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=105)
    }


def ignoring_head(fsdp):
    model = Net()
    return {"module": model, "ignored_modules": [model.head]}


def initialised_late(fsdp):
    def initialise(module):
        module.to_empty(device=device_type(), recurse=False)
        for param in module.parameters(recurse=False):
            param.data.copy_(torch.linspace(-0.3, 0.3, param.numel()).view_as(param))

    with torch.device("meta"):
        return {"module": Net(), "param_init_fn": initialise}


def summoning(model):
    with type(model).summon_full_params(model), torch.no_grad():
        model.head.weight.mul_(3)
        model.blocks[1].up.bias.fill_(0.5)
    with type(model).summon_full_params(model, writeback=False), torch.no_grad():
        shapes = [(name, list(p.shape)) for name, p in model.named_parameters()]
        model.head.weight.zero_()
    return sorted(shapes), train(model)


def full_state(model):
    start = {key: value.clone() for key, value in model.state_dict().items()}
    train(model)
    config = torch.distributed.fsdp.FullStateDictConfig(offload_to_cpu=True, rank0_only=True)
    with type(model).state_dict_type(model, shardkit.fsdp.StateDictType.FULL_STATE_DICT, config):
        trained = {key: value.tolist() for key, value in sorted(model.state_dict().items())}
    model.load_state_dict(start)
    return trained, train(model)


def sharded_state(model):
    with type(model).state_dict_type(model, shardkit.fsdp.StateDictType.SHARDED_STATE_DICT):
        start = {key: value.clone() for key, value in model.state_dict().items()}
        train(model)
        model.load_state_dict(start)
    return sorted((key, type(value).__name__) for key, value in start.items()), train(model)


BF16 = torch.bfloat16
SCRIPTS = {
    "defaults": with_options(lambda fsdp: {}),
    "hybrid": with_options(lambda fsdp: {"mesh": mesh_2d("replicate", "shard")}),
    "reshard": with_options(lambda fsdp: {"reshard_after_forward": True}),
    "stay": with_options(lambda fsdp: {"reshard_after_forward": False}),
    "reshard to 2": with_options(lambda fsdp: {"reshard_after_forward": 2}),
    "placement": with_options(lambda fsdp: {"shard_placement_fn": lambda p: Shard(p.ndim - 1)}),
    "bf16": with_options(
        lambda fsdp: {"mp_policy": fsdp.MixedPrecisionPolicy(BF16, torch.float32)}
    ),
    "bf16 reduce": with_options(lambda fsdp: {"mp_policy": fsdp.MixedPrecisionPolicy(BF16)}),
    "offload": with_options(
        lambda fsdp: {"offload_policy": fsdp.CPUOffloadPolicy(pin_memory=False)}
    ),
    "no sync": with_setter("set_requires_gradient_sync"),
    "no all-reduce": with_setter("set_requires_all_reduce"),
    "stay after backward": with_setter("set_reshard_after_backward"),
    **{
        script.__name__: script
        for script in (
            lists,
            ignored,
            meta,
            tensor_parallel,
            spmd_mesh,
            tuned,
            unshard_and_reshard,
            stock_clipping,
        )
    },
    **{f"FSDP1 {s.name}": strategy(s.name) for s in shardkit.fsdp.ShardingStrategy},
    "FSDP1 by size": fsdp1(by_size),
    "FSDP1 bf16": fsdp1(lambda fsdp: {"mixed_precision": fsdp.MixedPrecision(BF16, torch.float32)}),
    "FSDP1 ignored": fsdp1(ignoring_head),
    "FSDP1 meta": fsdp1(initialised_late),
    "FSDP1 no_sync": fsdp1(
        use=lambda m: train(m, before_micro=lambda last: None if last else m.no_sync())
    ),
    "FSDP1 clip": fsdp1(use=lambda m: train(m, after_backward=lambda: m.clip_grad_norm_(0.1))),
    "FSDP1 summon": fsdp1(use=summoning),
    "FSDP1 full state": fsdp1(use=full_state),
    "FSDP1 sharded state": fsdp1(
        lambda fsdp: {"device_mesh": _mesh.world_device_mesh(device_type())}, sharded_state
    ),
}


def leaves(value):
    return torch.utils._pytree.tree_leaves(value)


@functools.cache
def torchs_result(name):
    torch.manual_seed(0)
    return leaves(SCRIPTS[name](torch.distributed.fsdp))


@pytest.mark.parametrize("name", SCRIPTS)
@on_ranks(4)
def test_only_the_import_changes(name):
    torch.manual_seed(0)
    ours = leaves(SCRIPTS[name](shardkit.fsdp))
    tolerance = 1e-2 if "bf16" in name else 2e-5
    for our, their in zip(ours, torchs_result(name), strict=True):
        close = isinstance(their, float) and abs(our - their) <= tolerance * max(1, abs(their))
        assert close or our == their, f"{our} but torch has {their}"


@on_ranks(4, transports=["c10d"])
def test_a_backends_own_collectives():
    """The road that NCCL takes, here with Gloo's."""
    _mesh._meshes.clear()
    _mesh.BACKENDS["cpu"] = lambda *peers, device: dist.ProcessGroupGloo(*peers[:4])
    try:
        for name in ("defaults", "reshard to 2", "placement", "no all-reduce"):
            inspect.unwrap(test_only_the_import_changes)(name)
    finally:
        del _mesh.BACKENDS["cpu"]
        _mesh._meshes.clear()


@on_ranks(2)
def test_stock_dcp_resumes(tmp_path):
    def fresh():
        model = shard_blocks(Net())
        return model, torch.optim.AdamW(model.parameters(), lr=0.02)

    model, optimizer = fresh()
    train(model, optimizer)
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
    resumed = fresh()
    state = dict(enumerate(get_state_dict(*resumed)))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(*resumed, model_state_dict=state[0], optim_state_dict=state[1])
    assert train(*resumed) == train(model, optimizer)


def test_every_method_and_argument_exists():
    theirs = torch.distributed.fsdp
    for name, method in inspect.getmembers(theirs.FSDPModule, inspect.isfunction):
        if not name.startswith("_"):
            ours = getattr(shardkit.fsdp.FSDPModule, name)
            assert list(inspect.signature(ours).parameters) == list(
                inspect.signature(method).parameters
            )
    for name in ("fully_shard", "FullyShardedDataParallel"):
        expected = list(inspect.signature(getattr(theirs, name)).parameters)
        assert (
            list(inspect.signature(getattr(shardkit.fsdp, name)).parameters)[: len(expected)]
            == expected
        )
