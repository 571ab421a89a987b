"""The format that torch.save had before it wrote zips. The truth is torch.load's reading."""

import json

import pytest
import torch
from states import (
    SAFETENSORS_DTYPES,
    SAMPLES,
    assert_same,
    other_values,
    plain_values,
    random_tensors,
    read_by_tool,
    saved,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def saved_as_before(state, path, **options):
    return saved(state, path, _use_new_zipfile_serialization=False, **options)


@pytest.mark.parametrize("protocol", [2, 5])
def test_tensors_views_and_plain_values(tool, tmp_path, protocol):
    base = torch.rand(7, 11)
    state = {
        "dtypes": random_tensors(SAFETENSORS_DTYPES),
        "views": [base, base.T, base[2:, ::3], torch.nn.Parameter(base[5])],
        "many": {f"layer{i}.weight": torch.tensor([i]) for i in range(700)},
    }
    state |= plain_values() | other_values()
    path = saved_as_before(state, tmp_path / "weights", pickle_protocol=protocol)
    assert_same(read_by_tool(tool, path, tmp_path), state)
    assert tool.json("verify", path)["checksums"] is False


@pytest.mark.filterwarnings("ignore::torch.serialization.SourceChangeWarning")
def test_a_file_that_python_2_wrote(tool, tmp_path, monkeypatch):
    path = SAMPLES / "python2.pth"
    monkeypatch.setattr("__main__.Head", torch.nn.Identity, raising=False)
    wanted = torch.load(path, weights_only=False, encoding="latin1")
    del wanted["args"], wanted["module"]
    found = read_by_tool(tool, path, tmp_path, "--exclude", "args", "--exclude", "module")
    assert_same(found, wanted)
    assert "__main__.Head" in tool("inspect", path).stdout


def test_shards_of_both_formats_with_and_without_an_index(tool, tmp_path):
    state = {"a": torch.rand(2, 3), "b": torch.rand(5).half()}
    files = {"a": "pytorch_model-00001-of-00002.bin", "b": "pytorch_model-00002-of-00002.bin"}
    saved_as_before({"a": state["a"]}, tmp_path / files["a"])
    saved({"b": state["b"]}, tmp_path / files["b"])
    assert_same(read_by_tool(tool, tmp_path, tmp_path), state)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(read_by_tool(tool, tmp_path, tmp_path), state)


def test_a_file_that_is_cut_short_anywhere(tool, tmp_path):
    path = saved_as_before({"a": torch.rand(3), "b": torch.arange(4)}, tmp_path / "old.pt")
    whole = path.read_bytes()
    for size in range(len(whole) - 1, 15, -7):
        path.write_bytes(whole[:size])
        assert "cut short" in tool("verify", path, status=1).stderr, size


def test_a_storage_of_another_size_than_its_tensor_expects(tool, tmp_path):
    path = saved_as_before({"a": torch.zeros(3)}, tmp_path / "old.pt")
    path.write_bytes(path.read_bytes()[:-20] + (4).to_bytes(8, "little") + bytes(16))
    assert "has 4 elements; expected 3" in tool("verify", path, status=1).stderr
