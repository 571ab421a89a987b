"""Times snapshots on two ranks that count as two hosts, with their folders in memory.

The stall and the resume are of `large`, beside one copy. Then `dense` trains with a snapshot, or a
background save, after every step. The copies to the other host go over loopback.
"""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from checkpoint import make_state, on_ranks, race, say
from gpt import VOCABULARY, Gpt, next_byte_loss
from workloads import WORKLOADS

from shardkit import checkpoint
from shardkit.fsdp import fully_shard
from shardkit.optim import AdamW

STEPS_IN_A_ROUND = 3


def time_large(root: Path, local: Path) -> None:
    state = make_state("large")
    tensors = [tensor.to_local() for tensor in state.values()]
    copies = [tensor.clone() for tensor in tensors]
    manager = checkpoint.Manager(root, local=local, background=True, keep_last=1)
    steps = itertools.count()

    def copy() -> None:
        for source, target in zip(tensors, copies, strict=True):
            target.copy_(source)

    def snapshot(and_save: bool):
        manager.snapshot(state, step := next(steps))
        if and_save:
            manager.save(state, step)
        return manager.wait

    def resume():
        assert checkpoint.Manager(root, local=local).resume(state) is not None

    snapshot(and_save=False)()
    stalls = {"snapshot": partial(snapshot, False), "snapshot and save": partial(snapshot, True)}
    times = race({"copy": copy} | stalls, 5)
    times |= {f"{name} again": ms for name, ms in race({"copy": copy, "resume": resume}, 5).items()}
    for name in stalls:
        say(f"{name}: stalls {times[name]:.0f} ms, {times[name] / times['copy']:.2f}x one copy")
    ratio = times["resume again"] / times["copy again"]
    say(f"resume: {times['resume again']:.0f} ms, {ratio:.2f}x one copy (targets: 1.3x and 3x)")
    manager.clear_snapshots()


def time_training(root: Path, local: Path) -> None:
    dense = WORKLOADS["dense"]
    model = Gpt(dense.layers, dense.width, dense.heads, dense.tokens, fully_shard)
    optimizer = AdamW(model.parameters())
    windows = torch.randint(VOCABULARY, (dense.batch, dense.tokens + 1))
    state = {"model": model, "optimizer": optimizer}
    manager = checkpoint.Manager(root / "run", local=local)
    steps = itertools.count()

    def train(after_step):
        pending = None
        for _ in range(STEPS_IN_A_ROUND):
            optimizer.zero_grad()
            next_byte_loss(model, windows).backward()
            optimizer.step()
            pending = after_step()
        pending.result() if pending else manager.wait()

    ways = {
        "nothing": lambda: None,
        "snapshot": lambda: manager.snapshot(state, next(steps)),
        "async_save": lambda: checkpoint.async_save(state, checkpoint_id=root / "latest"),
    }
    times = race({name: partial(train, way) for name, way in ways.items()}, 7)
    for name, ms in times.items():
        say(f"dense with {name}: {ms / STEPS_IN_A_ROUND:.0f} ms, {ms / times['nothing'] - 1:+.1%}")
    say("target: a snapshot adds at most 10%")


def time_all(root: Path) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as local:
        time_large(root / "large", Path(local))
        time_training(root / "dense", Path(local))
        dist.barrier()


if __name__ == "__main__":
    on_ranks(time_all)
