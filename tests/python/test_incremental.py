"""Steps that store only what changed, and tied weights that are stored once."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_default
from saved_states import assert_same, train, weights, wrap
from torch import nn

import shardkit
from shardkit.checkpoint import Manager, load, read, save


def mostly_frozen(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 1001), nn.Linear(1001, 601), nn.Linear(601, 1))
    model[:2].requires_grad_(False)
    model = wrap(model, "shardkit")
    return {"model": model, "optimizer": torch.optim.AdamW(model[2].parameters())}


def unshared_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir() if path.stat().st_nlink == 1)


@on_default(3)
def test_a_step_stores_what_changed_and_stands_alone(tmp_path):
    run = mostly_frozen(0)
    Manager(tmp_path / "run").save(run, 0)  # In version 1, and with no optimizer state yet.
    manager = Manager(tmp_path / "run", keep_last=2, incremental=True, background=True)
    for step in (1, 2, 3):
        train(*run.values(), [step])
        manager.save(run, step)
    manager.wait()
    assert manager.steps() == [2, 3]
    assert unshared_bytes(manager.path(3)) < 0.03 * 4 * 1001 * 601
    dist.barrier()

    with torch.no_grad():
        run["model"][0].bias.data.add_(1)  # No flag and no version counter shows it.
    manager.save(run, 4)
    manager.wait()
    if dist.get_rank() == 0:
        shutil.copytree(manager.path(4), tmp_path / "copy")
        shutil.rmtree(tmp_path / "run")
    dist.barrier()
    load(fresh := mostly_frozen(1), checkpoint_id=tmp_path / "copy")
    assert_same(weights(fresh["model"]), weights(run["model"]))


def test_incremental_steps_cannot_be_for_dcp(tmp_path):
    with pytest.raises(shardkit.Error, match="incremental steps cannot have the format dcp"):
        Manager(tmp_path, no_dist=True, incremental=True, format="dcp")


def with_head(seed, tied):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(2, 50_000), nn.Linear(50_000, 2, bias=False))
    if tied:
        model[1].weight = model[0].weight
    return wrap(model, "shardkit")


@pytest.mark.parametrize("format", ["shardkit", "dcp"])
@on_default(3)
def test_tied_weights_are_stored_once_and_load_under_each_name(tmp_path, format):
    """One rank's shard is empty."""
    model = with_head(0, tied=True)
    save({"model": model}, checkpoint_id=tmp_path, format=format)
    assert unshared_bytes(tmp_path) < 1.1 * 4 * 100_000
    assert_same(list(read(tmp_path)["model"].values()), 2 * weights(model))
    for loader in (load, dcp.load) if format == "dcp" else (load,):
        loader({"model": (untied := with_head(1, tied=False))}, checkpoint_id=tmp_path)
        assert_same(weights(untied), 2 * weights(model))


def test_views_of_one_storage_are_not_taken_for_ties(tmp_path):
    square = torch.randn(3, 3, dtype=torch.complex64)
    views = [square, square.T, square.conj(), square[:2], square[1:], square.view(torch.int64)]
    save({"views": views}, checkpoint_id=tmp_path, no_dist=True)
    assert_same(read(tmp_path)["views"], views)
