"""A load takes the entries that it is asked for from beside objects that it cannot rebuild."""

import argparse
import enum
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_default
from saved_states import mesh_of
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import shardkit
from shardkit.checkpoint import StorageReader, load, read
from shardkit.fsdp import fully_shard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


class Phase(enum.Enum):
    FIT = 1


def seeded_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 2))


def write_trainer_state(path):
    state = {
        "state_dict": seeded_model(0).state_dict(),
        "epoch": 3,
        "hyper_parameters": argparse.Namespace(lr=0.1),
        "loops": {"done": 5, "phases": ({Phase.FIT: 1},)},
    }
    if path.name == "dcp":
        dcp.save(state, checkpoint_id=path, no_dist=True)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=path.name == "zip")


@pytest.mark.parametrize("name", ["zip", "older", "dcp"])
@on_default(3)
def test_a_sharded_model_loads_from_a_trainers_state(tmp_path, name):
    if dist.get_rank() == 0:
        write_trainer_state(tmp_path / name)
    dist.barrier()
    model = fully_shard(seeded_model(1), mesh=mesh_of())

    def weights():
        return {key: value.full_tensor() for key, value in model.state_dict().items()}

    with pytest.raises(shardkit.Error, match=r'"hyper_parameters" .* "argparse.Namespace"'):
        load({"state_dict": model, "hyper_parameters": None}, checkpoint_id=tmp_path / name)
    torch.testing.assert_close(weights(), dict(seeded_model(1).state_dict()), rtol=0, atol=0)

    state = {"state_dict": model, "epoch": 0, "loops": {"done": 0}}
    load(state, checkpoint_id=tmp_path / name)
    torch.testing.assert_close(weights(), dict(seeded_model(0).state_dict()), rtol=0, atol=0)
    assert (state["epoch"], state["loops"]) == (3, {"done": 5})


@pytest.mark.parametrize(
    ("keys", "named"),
    [(None, "Namespace"), (["hyper_parameters.lr"], "Namespace"), (["loops"], "Phase")],
)
def test_asking_for_any_part_of_such_an_object_names_its_class(tmp_path, keys, named):
    write_trainer_state(tmp_path / "zip")
    with pytest.raises(shardkit.Error, match=named):
        read(tmp_path / "zip", keys)


def test_pytorchs_loader_reads_the_rest_through_ours(tmp_path):
    write_trainer_state(tmp_path / "older")
    state = {"state_dict": seeded_model(1).state_dict()}
    dcp.load(state, storage_reader=StorageReader(tmp_path / "older"), no_dist=True)
    torch.testing.assert_close(state["state_dict"], seeded_model(0).state_dict(), rtol=0, atol=0)

    reader = StorageReader(tmp_path / "older")
    with pytest.raises(dcp.CheckpointException, match=r"argparse\.Namespace"):
        dcp.load({"hyper_parameters": None}, storage_reader=reader, no_dist=True)


@on_default(3)
def test_megatrons_shards_are_cut_anew():
    wanted = {
        "embedding.word_embeddings.weight": torch.arange(32.0).view(8, 4),
        "decoder.layers.mlp.linear_fc1.weight": torch.arange(48).view(2, 6, 4).bfloat16(),
    }
    state = {
        key: distribute_tensor(torch.zeros_like(value), mesh_of(), [Shard(value.dim() - 1)])
        for key, value in wanted.items()
    }
    load(state, checkpoint_id=Path(__file__).parents[1] / "data/checkpoints/megatron-0.16")
    found = {key: value.full_tensor() for key, value in state.items()}
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
