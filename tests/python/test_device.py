"""What only an accelerator does, on the checking device. Any access that is not ordered fails."""

import contextlib
import importlib
import os
import tempfile
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import DEVICE, Ranks, on_ranks, pool
from saved_states import assert_same, mesh_of
from torch import nn
from torch.distributed.tensor import Shard
from twins import WIDTH, Block, Net, Twins, batch, loss_of, shard_blocks

import shardkit
import shardkit.optim
from shardkit import _C, checkpoint
from shardkit.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard


def on_device(*sizes):
    return on_ranks(*sizes, transports=[DEVICE])


def checker():
    return importlib.import_module("checking_device")


@contextlib.contextmanager
def reported(fault):
    with pytest.raises(RuntimeError, match=fault):
        yield
    assert checker().native.take_reports()
    torch.accelerator.synchronize()


@on_device(1)
def test_the_device_finds_each_kind_of_race():
    side, x = torch.checking.Stream(), torch.ones(4)
    with reported("reads memory without waiting for fill_"), torch.checking.stream(side):
        x.sum()
    with torch.checking.stream(side):
        x.sum()
    with reported("writes memory without waiting for sum"):
        x.zero_()
    with torch.checking.stream(side):
        x.sum()
    del x
    with reported("may reuse freed memory"):
        torch.empty(1)

    pinned = torch.zeros(4, device="cpu").pin_memory()
    pinned.copy_(torch.ones(4), non_blocking=True)
    assert pinned.isnan().all()
    torch.accelerator.synchronize()
    torch.empty(4).copy_(pinned, non_blocking=True)
    assert pinned.add_(1).tolist() == [2] * 4
    with reported("the host wrote to pinned memory"):
        torch.accelerator.synchronize()


class Large(Block):
    """A bucket to itself. One matrix is most of it, and is gathered in place."""

    def __init__(self):
        super().__init__(hidden=1499)
        self.middle = nn.Linear(1499, 1499)

    def forward(self, x):
        return x + 0.1 * self.down(self.middle(self.up(x).tanh()).tanh())


def by_columns(param):
    return Shard(param.ndim - 1)


MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
OPTIONS = {
    "defaults": {},
    "columns": {"shard_placement_fn": by_columns},
    "mixed": {"mp_policy": MIXED},
    "offload": {"offload_policy": CPUOffloadPolicy(), "mp_policy": MIXED},
}


@pytest.mark.parametrize("shape", [(2,), (2, 2), (2, 1)])
@pytest.mark.parametrize("name", OPTIONS)
def test_buckets_in_flight_follow_the_plain_model(name, shape):
    size = shape[0] * (*shape, 1)[1]
    pool(size, on_device=True).run(follow_plain, name, shape)


def follow_plain(name, shape):
    twins = Twins(lambda: Net(block=Large), mesh=mesh_of(*shape), **OPTIONS[name])
    twins.tolerance = 3e-2 if "mp_policy" in OPTIONS[name] else 1e-4
    for step, all_reduce in enumerate((True, False, False, True)):
        twins.sharded.set_requires_all_reduce(all_reduce)
        twins.backward(step)
    twins.assert_same()
    twins.train(steps=1)


def scale_a_later_shard(net, x, rank, step):
    x = net.blocks[0](x)
    if step == 1:
        with torch.no_grad():
            net.blocks[2].up.bias.mul_(2)
    return net.blocks[2](net.blocks[1](x))


@pytest.mark.parametrize("block", [Block, Large])
@on_device(2)
def test_a_gather_follows_an_edit_within_the_pass(block):
    twins = Twins(lambda: Net(scale_a_later_shard, block))
    for step in range(2):
        with torch.no_grad():
            assert_same(
                twins.sharded(batch(0, 0), 0, step), twins.plain(batch(0, 0), 0, step), 1e-4
            )


def lose_the_link(shape):
    """In backward, while a gather is under way."""
    model, native = shard_blocks(Net(block=Large), mesh=mesh_of(*shape)), checker().native
    model.blocks[2].set_gradient_divide_factor(1)
    loss_of(model(batch(0, 0))).backward()
    loss = loss_of(model(batch(0, 0)))
    native.set_link(native.Link.DOWN)
    with pytest.raises(RuntimeError, match="the link is down"):
        loss.backward()
    model.reset_iter_state()
    torch.empty(1)


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_a_failed_collective_leaves_no_stream_using_freed_memory(shape):
    with contextlib.closing(Ranks(2, on_device=True)) as ranks:
        ranks.run(lose_the_link, shape)


@on_device(2)
def test_the_host_may_write_offloaded_shards_after_a_forward():
    model = shard_blocks(Net(), offload_policy=CPUOffloadPolicy())
    with torch.no_grad():
        model(batch(0, 0))
        model.head.weight.zero_()
        model.head.bias.zero_()
        assert not model(batch(0, 0)).any()


def side_by_side(net, x, rank, step):
    """Two blocks do not depend on each other, so the program does not order them."""
    main = torch.accelerator.current_stream()
    side = getattr(net, "side", main)
    x = net.blocks[0](x)
    side.wait_stream(main)
    x.record_stream(side)
    first = net.blocks[1](x)
    with torch.checking.stream(side):
        second = net.blocks[2](x)
    first = first * 2
    main.wait_stream(side)
    second.record_stream(main)
    return first + second


@pytest.mark.parametrize("blocks", [(Large, Block, Block), (Block, Block, Large)])
@on_device(2)
def test_units_may_be_called_on_different_streams(blocks):
    twins = Twins(lambda: Net(side_by_side, partial(next, (block() for block in blocks))))
    twins.tolerance = 1e-4
    for model in (twins.plain, twins.sharded):
        model.blocks[2].requires_grad_(False)  # No gradient then tells the engine of its backward.
    twins.train(steps=1)
    twins.sharded.side = torch.checking.Stream()
    twins.train(steps=2)


@pytest.mark.parametrize("compiled", [False, True])
@on_device(2)
def test_the_outermost_unit_moves_its_inputs(compiled):
    twins = Twins()
    model = torch.compile(twins.sharded, backend="eager") if compiled else twins.sharded
    assert_same(model(batch(0, 0).cpu()), twins.plain(batch(0, 0)), 1e-5)


@on_device(2)
def test_a_step_after_a_resume_never_makes_the_host_wait(tmp_path):
    twins = Twins()
    optimizer = shardkit.optim.AdamW(twins.sharded.parameters(), fused=True)

    def step():
        optimizer.zero_grad()
        twins.sharded_loss(0).backward()
        shardkit.optim.clip_grad_norm_(twins.sharded.parameters(), 0.1)
        optimizer.step()

    step()
    state = {"model": twins.sharded, "optimizer": optimizer}
    checkpoint.save(state, checkpoint_id=tmp_path)
    for resume in (
        lambda: checkpoint.load(state, checkpoint_id=tmp_path),
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
    ):
        resume()
        checker().take_counts()
        step()
        assert checker().take_counts().host_waits == 0


@pytest.mark.parametrize("case", ["large blocks", "small blocks"])
@on_device(2)
def test_a_step_costs_the_device_no_more_than_fsdp2s(case):
    with torch.device("cpu"):
        ours, theirs = importlib.import_module("counts").costs_of(case)
    assert ours.host_waits == 0
    assert ours.launches <= theirs.launches / (2 if case == "small blocks" else 1)
    assert ours.seconds <= theirs.seconds
    assert ours.peak_bytes <= (1.2 if case == "small blocks" else 1.01) * theirs.peak_bytes
    assert ours.bytes_copied < (1.05 if case == "small blocks" else 1) * theirs.bytes_copied


def unseen_alias(tensor):
    """As a graph that is replayed has it."""
    memory = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(memory, 0, tensor.shape)


@pytest.mark.parametrize("write", ["at once", "unseen after backward", "by freeing"])
@on_device(2)
def test_only_a_write_waits_for_a_background_save(tmp_path, write):
    model, extra = shard_blocks(Net()), torch.ones(1 << 20)
    alias = unseen_alias(extra)
    loss_of(model(batch(0, 0))).backward()
    checker().take_counts()
    checker().native.hold_event_waits(True)  # As if the copy took long.
    try:
        saving = checkpoint.async_save({"model": model, "extra": extra}, checkpoint_id=tmp_path)
        if write == "at once":
            extra.zero_()
        elif write == "by freeing":
            del extra
        loss = loss_of(model(batch(0, 0)))
        if write != "at once":
            assert not checker().native.has_waited_for("download")
        loss.backward()
        if write == "unseen after backward":
            alias.zero_()
    finally:
        checker().native.hold_event_waits(False)
    saving.result()
    assert checkpoint.read(tmp_path)["extra"].eq(1).all()


@on_device(2)
def test_running_out_of_memory_anywhere_leaves_the_next_step_clean():
    twins, native = Twins(mp_policy=MixedPrecisionPolicy(torch.float64)), checker().native
    twins.train(steps=2)
    x, failures = batch(dist.get_rank(), 0), 0
    while True:
        twins.sharded.zero_grad()
        native.fail_allocation_after(failures if dist.get_rank() == 1 else -1)
        with contextlib.suppress(RuntimeError):
            loss_of(twins.sharded(x)).backward()
        is_over = torch.tensor(native.fail_allocation_after(-1), device="cpu").int()
        twins.sharded.reset_iter_state()
        dist.all_reduce(is_over)
        if is_over:
            break
        failures += 1
    assert failures > 30
    twins.train(steps=2)


def wait_on_the_device_for_a_lost_rank():
    model, native = fully_shard(nn.Linear(WIDTH, WIDTH)), checker().native
    before = native.open_communicators()
    native.set_link(native.Link.SILENT)
    model(batch(0, 0))
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with tempfile.TemporaryFile("w+") as log:
        os.dup2(log.fileno(), 2)
        for _ in range(300):
            time.sleep(0.1)  # A real host would be waiting for its device.
            log.seek(0)
            if said := log.read():
                break
    _C.close_communicators(False)
    return said, before - native.open_communicators()


def test_a_lost_rank_is_named_while_the_host_is_blocked():
    with contextlib.closing(Ranks(2, timeout=2, on_device=True)) as ranks:
        ((said, closed),) = ranks.run(wait_on_the_device_for_a_lost_rank, lost=[1])
    assert "rank 1 died, froze or cannot be reached" in said
    assert closed == 1
