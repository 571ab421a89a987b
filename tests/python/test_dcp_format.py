"""`format="dcp"`: one set of files that both shardkit and stock PyTorch open."""

import argparse
import os
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.checkpoint.state_dict as torch_state_dict
from ranks import on_default, pool
from saved_states import Holder, adamw, assert_go_on_alike, assert_same, mesh_of, train, whole
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkit
from shardkit import checkpoint
from shardkit.checkpoint import state_dict

DTYPES = (torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.complex128)


def everything():
    values = torch.arange(35.0).view(7, 5)
    return {
        "dtypes": {str(dtype): values.to(dtype) for dtype in DTYPES},
        "odd": [torch.tensor(3), torch.zeros(0, 4), {"deep": values.t()}],
        "large": torch.arange(1_500_000.0),
        "pair": (values, 2),
        "plain": {"step": 7, "betas": (0.9, 0.99), "bytes": b"\0\xff", "nothing": None},
        "arguments": argparse.Namespace(rate=0.5),
    }


def save_everything(folder):
    state = everything()
    mesh = mesh_of(2, 2)
    for key, placements in {"grid": [Shard(0), Shard(1)], "rows": [Replicate(), Shard(0)]}.items():
        state[key] = distribute_tensor(torch.arange(35.0).view(7, 5), mesh, placements)
    state["few"] = distribute_tensor(torch.ones(1, 3), mesh_of(), [Shard(0)])
    checkpoint.async_save(state, checkpoint_id=folder, format="dcp", allow_pickle=True).result()


def test_stock_pytorch_converts_it_with_shardkit_absent(tmp_path):
    pool(4).run(save_everything, tmp_path / "saved")
    script = (
        "import sys; sys.modules['shardkit'] = None\n"
        "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save\n"
        "dcp_to_torch_save('saved', 'converted.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)
    values = torch.arange(35.0).view(7, 5)
    expected = everything() | {"grid": values, "rows": values, "few": torch.ones(1, 3)}
    assert_same(torch.load(tmp_path / "converted.pt", weights_only=False), expected)
    assert_same(checkpoint.read(tmp_path / "saved", allow_pickle=True), expected)


def save_a_run(folder):
    model, optimizer = adamw("shardkit", seed=0)
    train(model, optimizer, range(3))
    checkpoint.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder, format="dcp")


def resume_with_stock_pytorch(folder):
    unbroken, (model, optimizer) = adamw("plain", seed=0), adamw("fsdp2", seed=1)
    train(*unbroken, range(3))
    parts = torch_state_dict.get_state_dict(model, optimizer)
    state = dict(zip(("model", "optimizer"), parts, strict=True))
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    torch_state_dict.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_go_on_alike((model, optimizer), unbroken, tolerance=1e-5)


def test_fsdp2_resumes_from_it_on_another_number_of_ranks(tmp_path):
    pool(3).run(save_a_run, tmp_path)
    pool(2).run(resume_with_stock_pytorch, tmp_path)


class Loader(Holder):
    def load_state_dict(self, state):
        self.state = state


@on_default(3)
def test_what_differs_by_rank_comes_back_to_each_and_dcp_sees_the_first(tmp_path):
    def state_of(rank):
        loader = Loader({"seen": [7] * rank, "rng": torch.full((2,), rank), "same": 1})
        return {"tokens": 100 + rank, "loader": loader, "mixed": [torch.ones(1), f"rank {rank}"]}

    rank = dist.get_rank()
    with pytest.raises(shardkit.Error, match="PerRank"):
        checkpoint.save(state_of(rank), checkpoint_id=tmp_path)
    checkpoint.save(state_of(rank), checkpoint_id=tmp_path, format="dcp")
    for load, saver in ((checkpoint.load, rank), (dcp.load, 0)):
        found, expected = state_of(9), state_of(saver)
        load(found, checkpoint_id=tmp_path)
        assert_same(found.pop("loader").state, expected.pop("loader").state)
        assert_same(found, expected)
    assert checkpoint.read(tmp_path, "tokens") == {"tokens": 100}


@on_default(2)
def test_the_last_save_wins_whoever_made_it(tmp_path):
    savers = {
        "both": lambda state: checkpoint.save(state, checkpoint_id=tmp_path, format="dcp"),
        "ours": lambda state: checkpoint.save(state, checkpoint_id=tmp_path),
        "stock": lambda state: dcp.save(state, checkpoint_id=tmp_path),
        "ranks": lambda state: dcp.save(state, checkpoint_id=tmp_path, use_collectives=False),
    }
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    order = ["both", "both", "stock", "both", "ours", "both", "ranks", "both"]
    for version, name in enumerate(order):
        savers[name]({"w": distribute_tensor(torch.full((3,), version), mesh_of(), [Shard(0)])})
        assert checkpoint.read(tmp_path)["w"].tolist() == [version] * 3, name
        if name in ("both", "stock"):
            dcp.load(state := {"w": torch.zeros(3, dtype=torch.int64)}, checkpoint_id=tmp_path)
            assert state["w"].tolist() == [version] * 3, name
        assert (tmp_path / ".metadata").exists() == (name != "ours")
        dist.barrier()
    assert len({name[:25] for name in os.listdir(tmp_path) if name.startswith("shardkit")}) == 1


@on_default(2)
def test_a_manager_keeps_and_deletes_such_steps(tmp_path):
    model, optimizer = adamw("shardkit", seed=0)
    state = {"model": model, "optimizer": optimizer}
    manager = checkpoint.Manager(tmp_path, keep_last=2, background=True, format="dcp")
    for step in range(4):
        train(model, optimizer, [step])
        manager.save(state, step)
    manager.wait()
    assert sorted(os.listdir(tmp_path)) == ["step-2", "step-3"]
    again, by_dcp = adamw("shardkit", seed=1), adamw("plain", seed=1)[0].state_dict()
    assert checkpoint.Manager(tmp_path).resume(dict(zip(state, again, strict=True))) == 3
    dcp.load({"model": by_dcp}, checkpoint_id=manager.path(3))
    assert_same(dict(by_dcp), whole(state_dict.get_model_state_dict(model)))
    assert_go_on_alike((model, optimizer), again)


def test_a_flipped_bit_is_found(tmp_path):
    checkpoint.save(
        {"w": torch.full((100,), 7, dtype=torch.uint8)}, checkpoint_id=tmp_path, format="dcp"
    )
    (file,) = tmp_path.glob("*-00000.distcp")
    file.write_bytes(file.read_bytes().replace(b"\7" * 100, b"\7" * 99 + b"\6"))
    with pytest.raises(shardkit.Error, match='"w" is damaged'):
        checkpoint.read(tmp_path)


def test_an_index_that_pytorch_has_rewritten_is_the_newer_one(tmp_path):
    checkpoint.save({"a": torch.ones(2), "b": 1}, checkpoint_id=tmp_path, format="dcp")
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    del metadata.state_dict_metadata["b"]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert_same(checkpoint.read(tmp_path), {"a": torch.ones(2)})


@pytest.mark.parametrize(
    ("state", "format", "message"),
    [
        ({"a.b": 1, "a": {"b": 2}}, "dcp", 'two entries have the key "a.b"'),
        ({"a": 1}, "torch", "shardkit or dcp"),
        ({"a": 1}, "DCP!", "DCP!"),
    ],
)
def test_what_it_cannot_hold_is_refused_before_anything_is_written(
    tmp_path, state, format, message
):
    with pytest.raises(shardkit.Error, match=message):
        checkpoint.save(state, checkpoint_id=tmp_path / "saved", format=format)
    assert not os.listdir(tmp_path)
