"""What a run holds on to, and what it tells of itself."""

import gc
import os
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from ranks import on_ranks
from twins import Net, Twins, batch, loss_of, shard_blocks

import shardkit.checkpoint as dcp
from shardkit.checkpoint.state_dict import get_state_dict
from shardkit.fsdp import summary
from shardkit.optim import AdamW


def holdings():
    gc.collect()
    time.sleep(0.2)  # A save's thread ends just after it has reported.
    status = Path("/proc/self/status").read_text()
    return {
        "private KiB": int(re.search(r"RssAnon:\s*(\d+)", status)[1]),
        "objects": sys.getallocatedblocks(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


@on_ranks(2)
def test_2000_steps_with_background_saves_grow_nothing(tmp_path):
    model = shard_blocks(Net())
    optimizer = AdamW(model.parameters())

    def run(steps):
        for step in range(steps):
            loss_of(model(batch(dist.get_rank(), step))).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 25 == 0:
                state = dict(enumerate(get_state_dict(model, optimizer)))
                saving = dcp.async_save(state, checkpoint_id=tmp_path)
        saving.result()
        return holdings()

    before, after = run(200), run(2000)
    growth = {name: after[name] - before[name] for name in before}
    assert growth["private KiB"] < 2000, growth  # One KiB a step would show.
    assert growth["objects"] < 1000, growth
    assert growth["mappings"] <= 4, growth  # malloc may open an arena for a thread.
    assert growth["threads"] <= 0 and growth["descriptors"] <= 0, growth


@on_ranks(2)
def test_the_profiler_and_the_summary_name_each_unit():
    twins = Twins()
    twins.train(1)
    summary(twins.sharded, reset=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        twins.sharded_loss(1).backward()
    ranges = {event.key: event.count for event in profile.key_averages()}
    assert ranges["shardkit::gather blocks.1"] == 2
    assert ranges["shardkit::reduce blocks.1"] == 1

    units = summary(twins.sharded)
    assert [unit.name for unit in units] == ["Net", "blocks.0", "blocks.1", "blocks.2"]
    assert sum(u.whole_bytes for u in units) == sum(p.nbytes for p in twins.plain.parameters())
    assert str(units).splitlines()[-1].split()[:2] == ["total", "7"]


@on_ranks(2)
def test_a_memory_budget_saves_gathers():
    twins = Twins()
    twins.sharded.set_memory_budget(summary(twins.sharded)[1].whole_bytes)
    twins.train(7)
    summary(twins.sharded, reset=True)
    twins.train(1)
    assert [unit.gathers for unit in summary(twins.sharded)] == [1, 2, 2, 1]
