"""A folder of DCP's sharded safetensors that lacks files is not taken for a smaller model."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from states import assert_same, read_by_tool, saved

STATE = {
    "a": torch.rand(16, 3),
    "b": torch.rand(8, 5),
    "odd": torch.rand(101, 2),
    "few": torch.rand(5, 2),  # Its shards have 2, 2, 1 and 0 rows.
}


@pytest.fixture(scope="module")
def originals(tool, tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    saved(STATE, root / "state.pt")
    tool("run", "-n", 4, sys.executable, Path(__file__).with_name("sharded_safetensors.py"), root)
    return root


@pytest.fixture
def copy_of(originals, tmp_path):
    def copy(name, lose=None, **statement):
        folder = tmp_path / name
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(originals / name, folder)
        for path in folder.glob(lose) if lose else ():
            path.unlink()
        if statement:
            (folder / "shards.json").write_text(json.dumps(statement))
        return folder

    return copy


def refusal(tool, folder):
    result = tool("convert", folder, folder.with_suffix(".pt"), status=2)
    assert not folder.with_suffix(".pt").exists()
    return result.stderr


@pytest.mark.parametrize(
    ("name", "keys", "statement"),
    [
        ("odd", ["a", "odd"], {"ranks": 4}),
        ("series", ["odd", "b"], {"ranks": 4}),
        ("indexed", ["a"], {}),
        ("even", ["a", "b"], {"ranks": 4}),
        ("few_rows", ["a", "few"], {"ranks": 4}),
        ("hybrid", ["odd", "a", "b"], {"ranks": 4}),
        ("stages", ["a", "b"], {"files": 4}),
    ],
)
def test_a_folder_that_is_known_to_be_whole(tool, copy_of, tmp_path, name, keys, statement):
    folder = copy_of(name, **statement)
    read = read_by_tool(tool, folder, tmp_path)
    assert_same(dict(sorted(read.items())), {key: STATE[key] for key in sorted(keys)})
    tool("verify", folder)


@pytest.mark.parametrize("name", ["even", "odd", "few_rows", "series", "hybrid", "stages"])
def test_a_lost_last_rank(tool, copy_of, name):
    assert "shards.json" in refusal(tool, copy_of(name, lose="shard-00004-*"))
    stated = copy_of(name, lose="shard-00004-*", ranks=4)
    assert "up to number 3, but" in tool("verify", stated, status=1).stderr


def test_a_lost_replica_whose_tensors_no_other_file_mentions(tool, copy_of):
    assert "shards.json" in refusal(tool, copy_of("hybrid", lose="shard-0000[34]-*"))


def test_each_command_on_a_folder_in_doubt(tool, copy_of):
    folder = copy_of("even")
    assert '{"ranks": N}' in refusal(tool, folder)
    assert tool.json("verify", folder, status=2)["damaged"] is False
    assert '{"ranks": N}' in tool("diff", folder, folder, status=2).stderr
    assert '{"ranks": N}' in tool("inspect", folder).stderr
    tool("verify", min(folder.iterdir()))


def test_a_lost_file_of_the_last_rank(tool, copy_of):
    lost = "shard-00004-model-00002-*"
    assert '{"files": N}' in refusal(tool, copy_of("series", lose=lost))
    assert '{"files": N}' in refusal(tool, copy_of("series", lose=lost, ranks=4))
    assert "7 files" in tool("verify", copy_of("series", lose=lost, files=8), status=1).stderr


@pytest.mark.parametrize("statement", [{"ranks": 3}, {"ranks": 0}, {"ranks": "4"}, {"rank": 4}])
def test_a_wrong_statement(tool, copy_of, statement):
    assert "shards.json" in refusal(tool, copy_of("even", **statement))


def test_ranks_that_wrote_over_each_other(tool, copy_of):
    # Which rank wrote last is chance. Only the first one's shard passes for a whole tensor.
    folder = copy_of("overwritten")
    info = json.dumps({"a": {"saved_offsets": [0, 0]}})
    (path,) = folder.glob("*.safetensors")
    save_file({"a": STATE["a"][:4]}, path, {"DCP_SHARDING_INFO": info})
    assert "save_distributed=True" in refusal(tool, folder)
