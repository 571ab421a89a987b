"""Ranks meet through a store whatever it holds, and with few sockets."""

import contextlib
import copy
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import TRANSPORTS, Ranks
from torch.distributed.device_mesh import init_device_mesh

import shardkit
from shardkit import _C, checkpoint
from shardkit.fsdp import fully_shard


def join(store, rank, size, seconds):
    timeout = timedelta(seconds=seconds)
    mesh = _C.Mesh(store, rank, list(range(size)), 1, torch.device("cpu"), timeout, "", False, None)
    _C.agree(mesh, "test", None)
    return mesh.rank


def attempt(store, size, ranks=None, seconds=60):
    """Threads stand for the ranks, since here it is only the store that lasts."""
    with ThreadPoolExecutor(size) as threads:
        joining = [threads.submit(join, store, r, size, seconds) for r in ranks or range(size)]
    return [future.result() for future in joining]


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_attempts_that_ended_at_any_point_do_not_disturb_the_next(monkeypatch, transport):
    monkeypatch.setenv("SHARDKIT_TRANSPORT", transport)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()
    assert attempt(store, 3) == [0, 1, 2]
    # Rank 0's notice from the first attempt is still there.
    with pytest.raises(shardkit.Error, match="rank 0 of 3 did not arrive"):
        attempt(store, 3, ranks=[1, 2], seconds=0.2)
    with pytest.raises(shardkit.Error, match="2 of 3 did not arrive"):
        attempt(store, 3, ranks=[0, 1], seconds=0.2)
    for size in (3, 2, 4):
        assert attempt(store, size) == list(range(size))


def count_sockets():
    targets = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(descriptor))
    return sum(target.startswith("socket:") for target in targets)


def sockets_that_saving_takes(folder):
    before = count_sockets()
    checkpoint.save({"step": 1}, checkpoint_id=folder)
    checkpoint.async_save({"step": 2}, checkpoint_id=folder).result()
    return count_sockets() - before


def train_with_few_descriptors_to_spare():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    model = torch.nn.Linear(3, 11)
    # Enough for the communicators themselves, but not for a socket to every rank besides.
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 12, hard))
    fully_shard(model)(torch.ones(3)).sum().backward()
    assert model.bias.grad.full_tensor().tolist() == [1] * 11


def test_a_large_job_does_not_run_out_of_descriptors(tmp_path):
    with contextlib.closing(Ranks(12)) as ranks:
        taken = ranks.run(sockets_that_saving_takes, tmp_path, transport="c10d")
        # Each of the two channels has a listening socket, and at most four neighbours in its tree.
        assert max(taken) <= 2 * 5
        ranks.run(train_with_few_descriptors_to_spare, transport="c10d")


def train_with(interfaces):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=interfaces):
        torch.manual_seed(0)
        plain = torch.nn.Linear(300, 701)
        model = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (3,)))
        for each in (plain, model):
            each(torch.ones(300)).square().sum().backward()
    torch.testing.assert_close(model.weight.grad.full_tensor(), plain.weight.grad)


def test_gloo_itself_carries_the_rows_over_several_interfaces():
    with contextlib.closing(Ranks(3)) as ranks:
        ranks.run(train_with, "lo,lo", transport="c10d")
