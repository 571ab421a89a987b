"""Ranks that die, freeze or are interrupted."""

import os
import signal
import subprocess
import sys
import threading

import pytest
import torch.distributed as dist
from ranks import TRANSPORTS, Ranks
from twins import Net, batch, shard_blocks


def lose_a_rank(victim, signal_number, phase):
    os.environ["SHARDKIT_TIMEOUT"] = "2"

    def route(net, x, rank, step):
        for block in net.blocks:
            x = block(x)
            if step == 1 and dist.get_rank() == victim:
                strike = lambda _: os.kill(os.getpid(), signal_number)  # noqa: E731
                x.register_hook(strike) if phase == "backward" else strike(x)
        return x

    dist.barrier()
    model = shard_blocks(Net(route))
    model(batch(0, 0)).sum().backward()
    with pytest.raises(RuntimeError) as caught:
        model(batch(0, 0), step=1).sum().backward()
    return str(caught.value)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("victim", "signal_number", "phase"),
    [
        (2, signal.SIGKILL, "forward"),
        (0, signal.SIGKILL, "backward"),
        (1, signal.SIGSTOP, "backward"),
    ],
)
def test_the_others_name_a_lost_rank(transport, victim, signal_number, phase):
    ranks = Ranks(4)
    try:
        messages = ranks.run(
            lose_a_rank, victim, signal_number, phase, transport=transport, lost={victim}
        )
    finally:
        ranks.close()
    assert len(messages) == 3
    for message in messages:
        assert f"rank {victim} d" in message, message


def skip_a_unit_and_wait():
    os.environ["SHARDKIT_TIMEOUT"] = "1"

    def route(net, x, rank, step):
        x = net.blocks[1](x) if rank == 0 else x
        dist.barrier()
        return x

    model = shard_blocks(Net(route))
    if dist.get_rank() == 1:
        return model(batch(0, 0), 1)
    with pytest.raises(RuntimeError) as caught:
        model(batch(0, 0))
    return str(caught.value)


def test_a_rank_that_skips_a_unit_and_waits_in_the_users_collective_is_explained():
    ranks = Ranks(2)
    try:
        (message,) = ranks.run(skip_a_unit_and_wait, transport="c10d", lost={1})
    finally:
        ranks.close()
    assert 'gather of unit "blocks.1"' in message, message
    assert "skipped that unit, and be waiting in a collective of your own" in message


def interrupt_a_wait():
    model = shard_blocks(Net())
    if dist.get_rank() == 0:
        # The timer can fire only if the wait has released the GIL.
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            model(batch(0, 0))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_ctrl_c_ends_a_wait(transport):
    ranks = Ranks(2)
    try:
        ranks.run(interrupt_a_wait, transport=transport)
    finally:
        ranks.close()


def test_importing_starts_no_thread():
    script = """
import os, torch.distributed.fsdp
before = len(os.listdir("/proc/self/task"))
import shardkit.checkpoint, shardkit.fsdp, shardkit.optim
assert len(os.listdir("/proc/self/task")) == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
