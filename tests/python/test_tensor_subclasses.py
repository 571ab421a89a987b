"""torchao's float8 training, 4-bit weights and 8-bit optimizer state, beside FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp as torch_fsdp
from ranks import on_default, on_ranks, pool
from saved_states import assert_same, mesh_of
from torch import nn
from twins import Block, Net, loss_of, shard_blocks, whole

import shardkit
import shardkit.optim
from shardkit import checkpoint
from shardkit.checkpoint import state_dict
from shardkit.fsdp import MixedPrecisionPolicy, fully_shard

float8 = pytest.importorskip("torchao.float8")
low_bit = pytest.importorskip("torchao.optim")
nf4 = pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")

WIDTH = 64


def in_float8(seed=0, hidden=96, gathered=True):
    torch.manual_seed(seed)
    model = Net(block=lambda: Block(WIDTH, hidden), width=WIDTH)
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=gathered, emulate=True)
    float8.convert_to_float8_training(model.blocks, config=config)
    return model


class Adapted(nn.Module):
    """QLoRA."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(nf4.to_nf4(torch.randn(WIDTH, WIDTH) / 8, 16, 8), False)
        self.adapter = Block(WIDTH, 3)

    def forward(self, x):
        return nf4.linear_nf4(self.adapter(x), self.base)


def in_4_bits(seed=0):
    torch.manual_seed(seed)
    return Net(block=Adapted, width=WIDTH)


def train(model, optimizer, steps, rank=0, after_step=lambda model: None):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        x = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(10 * step + rank))
        losses.append(loss_of(model(x)))
        losses[-1].backward()
        with torch.compiler.set_stance("force_eager"):  # torchao would compile for each shape.
            optimizer.step()
        after_step(model)
    return torch.stack(losses).detach()


def adamw(model, kind=torch.optim.AdamW):
    return model, kind(model.parameters(), lr=0.01)


@pytest.mark.parametrize(
    ("make", "dtype", "precompute"),
    [(in_float8, None, False), (in_float8, torch.bfloat16, True), (in_4_bits, None, False)],
)
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@on_ranks(4)
def test_they_train_as_under_fsdp2(make, dtype, precompute, shape):
    options = {"mesh": mesh_of(*shape), "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
    after = float8.precompute_float8_dynamic_scale_for_fsdp if precompute else lambda model: None
    results = []
    for shard in (torch_fsdp.fully_shard, fully_shard):
        model, seen = shard_blocks(make(), shard, **options), []
        model.blocks[0].register_forward_pre_hook(
            lambda block, _, seen=seen: seen.append([type(p) for p in block.parameters()])
        )
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        losses = train(model, optimizer, range(3), dist.get_rank(), after)
        results.append((seen, losses, [p.grad for p in model.parameters()]))
    assert_same(*results, 1e-3)


@on_ranks(3)
def test_uneven_float8_shards_and_the_fused_optimizer_train_as_one_process():
    plain = adamw(in_float8(hidden=80, gathered=False))
    sharded = adamw(shard_blocks(in_float8(hidden=80)), shardkit.optim.AdamW)
    assert_same(train(*sharded, range(3)), train(*plain, range(3)), 1e-3)
    twin = adamw(copy.deepcopy(sharded[0]))
    assert_same(train(*twin, [3]), train(*plain, [3]), 1e-3)


@on_default(2)
def test_their_memory_is_released_and_a_write_to_it_is_refused():
    model, kept = shard_blocks(in_float8()), []
    model.blocks[0].register_forward_pre_hook(lambda block, _: kept.append(block.up.weight))
    model(torch.ones(16, WIDTH))
    with pytest.raises(RuntimeError, match="not gathered"):
        kept[0].to_original_precision()
    model.blocks[0].register_forward_hook(
        lambda block, *_: torch.autograd.graph.increment_version(block.up.weight)
    )
    model(torch.ones(16, WIDTH))
    with pytest.raises(shardkit.Error, match="was written to while it was gathered"):
        model(torch.ones(16, WIDTH))


def with_8_bit_state(seed):
    """The shards of one matrix are quantised on two ranks and too small on four."""
    torch.manual_seed(seed)
    sizes = iter((128, 512, 5))
    return Net(block=lambda: Block(WIDTH, next(sizes)), width=WIDTH)


RUNS = {
    "float8": (in_float8, torch.optim.AdamW),
    "4 bits": (in_4_bits, torch.optim.AdamW),
    "8-bit state": (with_8_bit_state, low_bit.AdamW8bit),
}


def new_run(name, seed):
    make, optimizer = RUNS[name]
    return adamw(shard_blocks(make(seed)), optimizer)


def save_and_go_on(name, folder, format):
    model, optimizer = run = new_run(name, 0)
    train(*run, range(2))
    state = {"model": model, "optimizer": optimizer}
    checkpoint.async_save(state, checkpoint_id=folder, format=format).result()
    return train(*run, range(2, 5))


def resume(name, folder, by_getters):
    run = new_run(name, 1)
    parts = state_dict.get_state_dict(*run) if by_getters else run
    checkpoint.load(
        state := dict(zip(("model", "optimizer"), parts, strict=True)), checkpoint_id=folder
    )
    if by_getters:
        state_dict.set_state_dict(
            *run, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return train(*run, range(2, 5))


@pytest.mark.parametrize("format", ["shardkit", "dcp"])
@pytest.mark.parametrize("name", RUNS)
def test_they_resume_exactly_and_on_another_number_of_ranks(tmp_path, name, format):
    expected = pool(2).run(save_and_go_on, name, tmp_path, format)[0]
    assert "pickle" not in (tmp_path / "manifest.json").read_text()
    for by_getters in (False, True):
        assert_same(pool(2).run(resume, name, tmp_path, by_getters)[0], expected)
    assert_same(pool(4).run(resume, name, tmp_path, False)[0], expected, 2e-3)


def test_8_bit_state_of_uneven_shards_resumes(tmp_path):
    expected = pool(3).run(save_and_go_on, "8-bit state", tmp_path, "shardkit")[0]
    for size in (3, 2):
        assert_same(pool(size).run(resume, "8-bit state", tmp_path, False)[0], expected, 2e-3)


@pytest.mark.parametrize("make", [in_float8, in_4_bits])
@on_default(2)
def test_a_model_on_the_meta_device_takes_a_checkpoint_or_a_full_state_dict(tmp_path, make):
    saved, x = shard_blocks(make()), torch.ones(16, WIDTH)
    checkpoint.save({"model": saved}, checkpoint_id=tmp_path)
    with torch.device("meta"):
        loaded = shard_blocks(make(1))
    checkpoint.load({"model": loaded}, checkpoint_id=tmp_path)
    assert_same(loaded(x), saved(x))
    for setter in (nn.Module.load_state_dict, state_dict.set_model_state_dict):
        setter(given := shard_blocks(make(1)), make().state_dict())
        assert_same(given(x), saved(x))


@on_default(2)
def test_a_float8_models_checkpoint_is_the_plain_ones(tmp_path):
    checkpoint.save({"model": shard_blocks(in_float8())}, checkpoint_id=tmp_path)
    expected = {key: whole(value) for key, value in in_float8(gathered=False).state_dict().items()}
    assert_same(checkpoint.read(tmp_path)["model"], expected)


@on_default(2)
def test_4_bit_shards_that_were_quantised_apart_are_refused():
    model = shard_blocks(in_4_bits())
    model.blocks[0].base.to_local().scaler_mean.add_(dist.get_rank())
    with pytest.raises(shardkit.Error, match="quantised apart"):
        model(torch.ones(16, WIDTH))


@on_default(3)
def test_a_subclass_that_cannot_be_cut_is_refused_by_name():
    with pytest.raises(shardkit.Error, match='"base"'):
        fully_shard(Adapted())
