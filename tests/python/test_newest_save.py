"""The newest save in a folder, or in a run, is the one that loads."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_default, on_ranks
from safetensors.torch import load_file, save_file
from saved_states import assert_same, mesh_of
from torch.distributed.tensor import Shard, distribute_tensor

import shardkit
from shardkit import checkpoint
from shardkit.checkpoint import Manager


def state_of(value):
    values = torch.full((1001,), float(value))
    return {"x": distribute_tensor(values, mesh_of(), [Shard(0)], src_data_rank=None)}


def loaded_by(load, path):
    load(state := state_of(-1), checkpoint_id=path)
    return state["x"].full_tensor().unique().item()


def on_rank_0(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


@pytest.mark.filterwarnings("ignore:Detected an existing checkpoint")
@on_default(2)
def test_saves_by_dcp_and_by_us_replace_each_other(tmp_path):
    for value in (0, 2):
        dcp.save(state_of(value), checkpoint_id=tmp_path)
        assert loaded_by(checkpoint.load, tmp_path) == loaded_by(dcp.load, tmp_path) == value
        checkpoint.save(state_of(value + 1), checkpoint_id=tmp_path)
        assert loaded_by(checkpoint.load, tmp_path) == value + 1
        with pytest.raises((dcp.CheckpointException, FileNotFoundError, AssertionError)):
            dcp.load(state_of(-1), checkpoint_id=tmp_path)


def test_dcp_beside_a_checkpoint_that_did_not_retire_it_is_refused(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "data/version1", tmp_path, dirs_exist_ok=True)
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(shardkit.Error, match=r"move away either \.metadata or manifest\.json"):
        checkpoint.read(tmp_path)


@pytest.mark.parametrize(
    ("write", "name"), [(save_file, "model.safetensors"), (torch.save, "pytorch_model.bin")]
)
def test_weights_in_another_format_and_our_saves_replace_each_other(write, name, tmp_path):
    def weights(value):
        return {"a": torch.full((70, 30), float(value)), "b": torch.ones(3)}

    for value in (0, 2):
        write(weights(value), tmp_path / name)
        os.utime(tmp_path / name, (0, 0))
        assert_same(checkpoint.read(tmp_path), weights(value))
        checkpoint.save(weights(value + 1), checkpoint_id=tmp_path)
        os.utime(tmp_path / "manifest.json", (0, 0))
        assert_same(checkpoint.read(tmp_path), weights(value + 1))
    write({"a": weights(4)["a"]}, tmp_path / name)
    with pytest.raises(shardkit.Error, match=r'only some of its tensors, such as "a"'):
        checkpoint.read(tmp_path)


def test_an_export_beside_a_checkpoint_does_not_hide_it(tmp_path):
    state = {"model": {"w": torch.ones(2)}, "step": 3}
    manager = Manager(tmp_path)
    manager.save(state, 3)
    export = manager.path(3) / "model.safetensors"
    checkpoint.convert(manager.path(3), export, include=["model"], strip_prefix="model")
    assert_same(checkpoint.read(manager.path(3)), state)
    save_file({"model.w": load_file(export)["w"] * 2}, manager.path(3) / "new")
    (manager.path(3) / "new").rename(export)
    resumed = dict.fromkeys(state)
    assert manager.resume(resumed) == 3
    assert_same(resumed, state)


@pytest.mark.parametrize("background", [False, True])
@on_ranks(2)
def test_a_run_that_starts_again_leaves_the_old_steps_behind(background, tmp_path):
    def manager():
        return Manager(tmp_path, keep_last=2, keep_best=1, metric="loss", background=background)

    old, state = manager(), state_of(0)
    for step in (5, 30, 40):
        old.save(state_of(-step), step, {"loss": step - 100})
    old.wait()
    dcp.save(state_of(-50), checkpoint_id=tmp_path / "step-50")
    for step in (10, 20, 30, 45, 60):
        manager().save(state_of(step), step, {"loss": step})
        assert manager().resume(state) == step
        assert_same(state, state_of(step))
    assert (old.steps(), old.best_step()) == ([10, 45, 60], 10)
    assert loaded_by(checkpoint.load, old.path(40)) == -40

    on_rank_0(lambda: [shutil.rmtree(old.path(step)) for step in old.steps()])
    with pytest.raises(shardkit.Error, match=r"step-40\.abandoned"):
        manager().resume(state)
    on_rank_0((tmp_path / "step-40.abandoned").unlink)
    assert manager().resume(state) == 40


@on_default(2)
def test_a_run_that_goes_back_keeps_the_steps_before(tmp_path):
    for step in (1, 2, 3, 4):
        Manager(tmp_path, keep_last=4).save(state_of(step), step)
    manager = Manager(tmp_path, keep_last=4)
    checkpoint.load(state := state_of(0), checkpoint_id=f"{tmp_path}/./step-2/")
    manager.save(state, 3)
    assert manager.steps() == [1, 2, 3]
    manager.save(state, 2)
    assert manager.steps() == [1, 2]


@pytest.mark.filterwarnings("ignore:.*step 2")
@pytest.mark.parametrize("resumes", [False, True])
@on_default(3)
def test_a_damaged_step_is_not_kept_in_place_of_an_intact_one(resumes, tmp_path):
    def manager():
        return Manager(tmp_path, keep_last=1, keep_best=2, metric="loss")

    run = manager()
    for step, loss in ((1, 2.0), (2, 1.0)):
        run.save(state_of(step), step, {"loss": loss})
    file = max(run.path(2).glob("*.safetensors"))
    on_rank_0(lambda: file.write_bytes(file.read_bytes()[::-1]))
    if resumes:
        assert run.resume(state_of(0)) == run.best_step() == 1
    for step in (3, 4, 5):
        run.save(state_of(step), step, {"loss": 2.0 + step})
        run = manager()
    assert (run.steps(), run.best_step()) == ([1, 3, 5], 1)


@on_ranks(2)
def test_a_failed_background_save_is_reported_by_a_save_that_stands(tmp_path):
    manager = Manager(tmp_path, background=True)
    on_rank_0(manager.path(1).touch)
    manager.save(state_of(1), 1)
    with pytest.raises(shardkit.Error, match=r"step-1.* is a file.*has started"):
        manager.save(state_of(2), 2)
    manager.save(state_of(3), 3)
    manager.wait()
    assert manager.steps() == [2, 3]


@pytest.mark.parametrize("spell", [Path, os.path.abspath], ids=["path", "absolute"])
def test_no_call_takes_a_mangled_url_for_a_folder(spell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state, url = {"x": torch.ones(1)}, spell("s3://bucket/run")
    checkpoint.save(state, checkpoint_id="local")
    calls = [
        lambda: checkpoint.save(state, checkpoint_id=url),
        lambda: checkpoint.async_save(state, checkpoint_id=url),
        lambda: checkpoint.load(state, checkpoint_id=url),
        lambda: checkpoint.read(url),
        lambda: checkpoint.convert(url, "copy"),
        lambda: checkpoint.convert("local", url),
        lambda: Manager(url),
        lambda: checkpoint.StorageReader(url).read_metadata(),
        lambda: checkpoint.load(state, storage_reader=checkpoint.FileSystemReader(url)),
        lambda: checkpoint.save(state, storage_writer=checkpoint.FileSystemWriter(url)),
    ]
    for call in calls:
        with pytest.raises(shardkit.Error, match=r"s3:/+bucket/run.* is a URL"):
            call()
    assert os.listdir() == ["local"]
