"""What released versions wrote must always open. The samples are never written again."""

import collections
import fractions
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import on_ranks
from saved_states import assert_same, mesh_of
from torch import nn

from shardkit.checkpoint import PerRank, load, read
from shardkit.fsdp import fully_shard

SAMPLE = Path(__file__).resolve().parents[1] / "data" / "version1-python"
TAGGED = {
    "size": torch.Size([2, 0]),
    "dtype": torch.bfloat16,
    "device": torch.device("cuda:1"),
    "bytearray": bytearray(b"\x00\xff"),
    "bytes_io": io.BytesIO(b"abc"),
    "array": np.arange(6, dtype=">u2").reshape(2, 3),
    "scalar": np.float32(0.5),
    "counter": collections.Counter({3: 1}),
    "deque": collections.deque([1, (2,)], maxlen=5),
    "pickled": fractions.Fraction(1, 3),
}


def new_run(shard=lambda model: model):
    model = nn.Linear(2, 5)
    nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
    shard(model)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.25)}


def train(run, steps):
    for _ in range(steps):
        run["optimizer"].zero_grad()
        (run["model"](torch.tensor([1.0, -2.0])) - torch.arange(5)).square().sum().backward()
        run["optimizer"].step()


def test_every_tag_of_version_1():
    found = read(SAMPLE, "tagged", allow_pickle=True)["tagged"]
    expected = dict(TAGGED)
    assert [type(value) for value in found.values()] == [type(value) for value in TAGGED.values()]
    assert found.pop("bytes_io").getvalue() == expected.pop("bytes_io").getvalue()
    assert repr(found) == repr(expected)


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE.with_name("version2-dcp")])
@on_ranks(2)
def test_a_run_of_each_version_resumes(sample):
    """Two ranks saved it after three steps."""
    run, unbroken = new_run(lambda model: fully_shard(model, mesh=mesh_of())), new_run()
    position = PerRank(None)
    load({**run, "position": position}, checkpoint_id=sample)
    assert position.value == 100 * torch.distributed.get_rank()
    train(run, 2)
    train(unbroken, 5)
    assert_same(dict(run["model"].state_dict()), dict(unbroken["model"].state_dict()), 1e-5)


@on_ranks(2)
def test_what_differs_by_rank_in_version_2():
    load(state := {"tokens": 0, "seed": None}, checkpoint_id=SAMPLE.with_name("version2-dcp"))
    rank = torch.distributed.get_rank()
    assert_same(state, {"tokens": 10 + rank, "seed": torch.tensor([rank])})


def test_an_incremental_step_with_a_tie_in_version_2():
    """The third of three steps, by two ranks. One file of each is from the first, which is gone."""
    frozen = torch.arange(350.0).view(7, 50)
    expected = {"frozen": frozen, "tied": frozen, "trained": torch.full((3,), 3.0), "step": 3}
    assert_same(read(SAMPLE.with_name("version2-incremental")), expected)
