"""DCP's planners, storage, stagers, results and errors, given to shardkit's functions."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as torch_dcp
from ranks import on_default
from safetensors.torch import load_file
from saved_states import adamw, assert_go_on_alike, assert_same, mesh_of, train, whole
from shardkit.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.tensor import Shard, distribute_tensor

import shardkit
import shardkit.checkpoint as dcp
from shardkit.checkpoint.format_utils import dcp_to_torch_save
from shardkit.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from shardkit.checkpoint.state_dict_saver import AsyncCheckpointerType, AsyncSaveResponse

VALUES = torch.arange(35.0).view(7, 5)
FORMATS = pytest.mark.parametrize("format", ["shardkit", "dcp"])


def sharded(values=VALUES):
    return distribute_tensor(values, mesh_of(), [Shard(0)])


class App:
    def __init__(self, seed, flat=False):
        self.run = adamw("shardkit", seed)
        self.options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def state_dict(self):
        return dict(zip("mo", get_state_dict(*self.run, options=self.options), strict=True))

    def load_state_dict(self, state):
        set_state_dict(*self.run, model_state_dict=state["m"], optim_state_dict=state["o"])


@on_default(2)
def test_a_partial_load_leaves_what_is_missing_as_dcp_does(tmp_path):
    dcp.save(
        {"model": {"a": sharded()}, "list": [torch.ones(1)]}, checkpoint_id=tmp_path, format="dcp"
    )
    results = []
    for load in (torch_dcp.load, dcp.load):
        model = {"a": sharded(-VALUES), "b": sharded(-VALUES)}
        state = {"model": model, "list": [torch.zeros(1), torch.zeros(1)], "step": 5}
        load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
        results.append(whole(state))
    assert_same(*results)
    assert results[1]["model"]["a"].equal(VALUES)
    with pytest.raises(shardkit.Error, match=r"\[7, 5\]"):
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load({"model": {"a": torch.zeros(2)}}, checkpoint_id=tmp_path, planner=planner)


@FORMATS
@on_default(3)
def test_the_metadata_is_what_dcp_would_give(tmp_path, format):
    def described(metadata):
        tensor = metadata.state_dict_metadata["m.w"]
        chunks = sorted(map(dataclasses.astuple, tensor.chunks))
        step = metadata.state_dict_metadata["step"]
        return tensor.size, tensor.properties.dtype, chunks, type(step), metadata.planner_data

    state = {"m": {"w": sharded()}, "step": 1}
    expected = described(torch_dcp.save(state, checkpoint_id=tmp_path / "stock"))
    returned = dcp.save(state, checkpoint_id=tmp_path / "now", format=format)
    later = dcp.async_save(state, checkpoint_id=tmp_path / "later", format=format).result()
    for metadata in (returned, later, dcp.FileSystemReader(tmp_path / "now").read_metadata()):
        assert isinstance(metadata, torch_dcp.Metadata)
        assert described(metadata) == expected


def test_errors_are_dcps_too(tmp_path):
    with pytest.raises(torch_dcp.CheckpointException, match="no checkpoint") as caught:
        dcp.load({"a": 1}, checkpoint_id=tmp_path)
    assert isinstance(caught.value, shardkit.Error)
    assert [error for error, _ in caught.value.failures.values()] == [caught.value]
    (tmp_path / "file").touch()
    with pytest.raises(torch_dcp.CheckpointException, match="a folder is needed"):
        dcp.async_save({"a": 1}, checkpoint_id=tmp_path / "file").result()


def test_a_writer_that_may_not_overwrite_minds_only_a_checkpoint(tmp_path):
    (tmp_path / "notes.txt").touch()
    dcp.save({"a": 1}, dcp.FileSystemWriter(tmp_path, overwrite=False))
    with pytest.raises(shardkit.Error, match="overwrite=False"):
        dcp.save({"a": 2}, dcp.FileSystemWriter(tmp_path, overwrite=False))
    assert dcp.read(tmp_path) == {"a": 1}


@on_default(2)
def test_pytorchs_stager_and_checkpointer_process_are_served_by_the_engine(tmp_path):
    state = {"w": sharded(VALUES.clone())}
    response = dcp.async_save(
        state,
        checkpoint_id=tmp_path,
        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        async_stager=DefaultStager(StagingOptions(False, True, True, False)),
    )
    assert isinstance(response, AsyncSaveResponse)
    response.staging_completion.result()
    state["w"].zero_()
    response.upload_completion.result()
    assert (tmp_path / "manifest.json").exists()
    assert dcp.read(tmp_path)["w"].equal(VALUES)


class Doubling(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        return super().transform_object(write_item, value * 2)


class Adding(DefaultStager):
    def stage(self, state_dict):
        return {key: value + 1 for key, value in state_dict.items()}


@on_default(2)
def test_a_planner_writer_or_stager_of_the_users_is_honoured(tmp_path):
    state = {"w": sharded()}
    dcp.save(state, checkpoint_id=tmp_path / "planner", planner=Doubling())
    assert dcp.read(tmp_path / "planner")["w"].equal(2 * VALUES)
    stager = Adding(StagingOptions(False, False, False, False))
    dcp.async_save(state, checkpoint_id=tmp_path / "stager", async_stager=stager).result()
    assert dcp.read(tmp_path / "stager")["w"].equal(VALUES + 1)
    options = {"save_distributed": True, "enable_consolidation": True}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path / "hf"), **options))
    (file,) = (tmp_path / "hf").glob("*.safetensors")
    assert load_file(file)["w"].equal(VALUES)
    with pytest.raises(shardkit.Error, match="format='shardkit' needs"):
        dcp.save(state, checkpoint_id=tmp_path / "none", planner=Doubling(), format="shardkit")


class Counting(dcp.DefaultLoadPlanner):
    committed = 0

    def commit_tensor(self, read_item, tensor):
        self.committed += 1


@FORMATS
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("as_stateful", [False, True])
@on_default(3)
def test_a_fresh_optimizer_resumes_through_a_planner_of_the_users(
    tmp_path, format, flat, as_stateful
):
    saved, resumed = App(0, flat), App(1, flat)
    for app in (saved, resumed):
        app.run[0].unused.requires_grad_(False)
    train(*saved.run, range(2))
    dcp.save({"app": saved}, checkpoint_id=tmp_path, format=format)
    state = {"app": resumed if as_stateful else resumed.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path, planner=(planner := Counting()))
    if not as_stateful:
        resumed.load_state_dict(state["app"])
    assert planner.committed > 0
    assert_go_on_alike(saved.run, resumed.run)


@FORMATS
@on_default(2)
def test_the_older_functions_and_the_converter(tmp_path, format):
    saved, resumed = App(0), App(1)
    train(*saved.run, range(2))
    dcp.save_state_dict(saved.state_dict(), dcp.FileSystemWriter(tmp_path / "c"), format=format)
    reader = dcp.FileSystemReader(tmp_path / "c")
    dcp.load_state_dict(state := {"m": resumed.state_dict()["m"]}, reader)
    resumed.load_state_dict(state | dcp.load_sharded_optimizer_state_dict(state["m"], "o", reader))
    dcp_to_torch_save(tmp_path / "c", file := tmp_path / f"{dist.get_rank()}.pt")
    assert_same(torch.load(file), whole(saved.state_dict()))
    assert_go_on_alike(saved.run, resumed.run)
