"""Objects that only a running pickle could rebuild do not keep the entries beside them from use."""

import argparse
import collections
import enum
import functools
import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from states import SAMPLES, assert_same, read_by_tool, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Phase(enum.Enum):
    FIT = 1
    TEST = 2


class Settings(dict):
    class Nested:
        pass


class WithKeywords:
    def __getnewargs_ex__(self):
        return (), {"size": 1}


class MadeByAMethod:
    def __reduce__(self):
        return Settings(a=1).copy, ()


def strangers():
    loop = argparse.Namespace()
    loop.itself = loop
    return {
        "namespace": loop,
        "enum": Phase.FIT,
        "by_enum": {Phase.FIT: torch.rand(2), Phase.TEST: torch.rand(3)},
        "by_tensor": {torch.rand(1): 1},
        "subclass": Settings(a=torch.rand(4)),
        "nested": Settings.Nested(),
        "keywords": WithKeywords(),
        "method": MadeByAMethod(),
        "partial": functools.partial(torch.optim.SGD, lr=0.1),
        "module": torch.nn.Linear(2, 3),
        "objects": np.array([None, 1]),
        "sparse": torch.eye(3).to_sparse(),
        "quantised": torch.quantize_per_tensor(torch.rand(5), 0.1, 0, torch.qint32),
        "conjugate": torch.ones(2, dtype=torch.complex64).conj(),
        "meta": torch.empty(2, device="meta"),
    }


def weights():
    marked = torch.nn.Parameter(torch.rand(3, 5))
    marked.phase = Phase.FIT
    return collections.defaultdict(Settings, marked=marked, steps=torch.arange(7))


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_weights_beside_objects_of_every_sort(tool, tmp_path, protocol, as_zip):
    model, others = weights(), strangers()
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": as_zip}
    path = saved(others | {"model": model}, tmp_path / "last.ckpt", **options)

    assert_same(read_by_tool(tool, path, tmp_path, "--include", "model"), {"model": model})
    # The two under the enum's members are counted, and the one that is a key is not.
    assert tool.json("verify", path)["tensors"] == len(model) + 2
    for key in others:
        error = tool("convert", path, tmp_path / "copy", "--include", key, status=2).stderr
        assert f'"{key}"' in error
        assert "--exclude" in error
    assert not (tmp_path / "copy").exists()
    assert "Settings.Nested" in tool("diff", path, path, "--include", "nested", status=2).stderr


def test_weights_beside_objects_in_dcp(tool, tmp_path):
    model = {"w": torch.rand(3, 5)}
    state = {"model": model, "args": argparse.Namespace(), "loop": {"phase": Phase.FIT}}
    dcp.save(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert tool.json("verify", tmp_path / "dcp")["checksums"] is True
    error = tool("convert", tmp_path / "dcp", tmp_path / "copy", status=2).stderr
    assert all(part in error for part in ('"args"', "argparse.Namespace", '"loop.phase"', "Phase"))
    found = read_by_tool(tool, tmp_path / "dcp", tmp_path, "--include", "model")
    assert_same(found, {"model": model})


@pytest.mark.parametrize("name", ["state.pt", "dcp"])
def test_verify_reads_the_tensors_inside_an_unknown_object(tool, tmp_path, name):
    hidden = torch.rand(9)
    state = {"w": torch.rand(2), "average": argparse.Namespace(w=hidden)}
    if name == "dcp":
        dcp.save(state, checkpoint_id=tmp_path / name, no_dist=True)
        file = tmp_path / name / "__0_0.distcp"
    else:
        file = saved(state, tmp_path / name)
    tool("verify", tmp_path / name)
    file.write_bytes(file.read_bytes().replace(hidden.numpy().tobytes(), bytes(36)))
    error = tool("verify", tmp_path / name, status=1).stderr
    assert file.name in error
    assert "CRC-32" in error


@pytest.fixture
def megatron(tmp_path):
    """A run's folder, whose latest iteration megatron-core wrote."""
    (tmp_path / "run" / "iter_0000003").mkdir(parents=True)
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("20\n")
    return shutil.copytree(SAMPLES / "megatron-0.16", tmp_path / "run" / "iter_0000020")


def test_megatron_reads_as_it_does_in_dcp(tool, tmp_path, megatron):
    listed = pickle.loads((megatron / ".metadata").read_bytes()).state_dict_metadata
    wanted = {
        key: torch.empty(about.size, dtype=about.properties.dtype)
        for key, about in listed.items()
        if hasattr(about, "size")
    }
    dcp.load(wanted, checkpoint_id=megatron, no_dist=True)
    assert len(wanted) == 3
    for path in (megatron, megatron.parent):
        found = read_by_tool(tool, path, tmp_path)
        assert found.keys() == listed.keys()
        assert_same({key: found[key] for key in wanted}, wanted)


def test_megatrons_common_state_is_not_passed_over_in_silence(tool, tmp_path, megatron):
    common = megatron / "common.pt"
    assert tool.json("inspect", megatron)["companions"] == [str(common)]
    assert tool.json("convert", megatron, tmp_path / "copy")["left_out"] == [str(common)]
    assert "common.pt" in tool("diff", megatron, tmp_path / "copy").stderr
    tool("verify", megatron)
    common.write_bytes(common.read_bytes().replace(b"iteration", b"iteratiom"))
    assert "common.pt" in tool("verify", megatron, status=1).stderr


def test_a_megatron_run_without_its_latest_iteration(tool, megatron):
    shutil.rmtree(megatron)
    assert 'iter_0000020" is missing' in tool("verify", megatron.parent, status=1).stderr
