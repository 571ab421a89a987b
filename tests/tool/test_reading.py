"""Files that PyTorch, safetensors and transformers wrote come through unchanged."""

import collections
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from states import (
    SAFETENSORS_DTYPES,
    SAMPLE_NAMES,
    assert_same,
    expected,
    other_values,
    plain_values,
    random_tensors,
    read_by_tool,
    sample,
    saved,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_dcp_of_each_release(tool, tmp_path, name):
    assert_same(read_by_tool(tool, sample(name), tmp_path), expected(name))


def test_dcp_with_lists_tuples_and_a_file_for_each_item(tool, tmp_path):
    state = {
        "layers": [{"w": torch.rand(2, 3).T}, [torch.rand(2), 7], None],
        "pair": (torch.rand(2), {"inner": torch.arange(3)}),
        "a.b": {"c.d": 1},
        "many": {str(i): torch.tensor([i]) for i in range(300)},
        "dtypes": random_tensors([*SAFETENSORS_DTYPES, torch.complex128]),
        "others": other_values(),
    }
    writer = dcp.FileSystemWriter(tmp_path / "dcp", single_file_per_rank=False, sync_files=False)
    dcp.save(state, storage_writer=writer, no_dist=True)
    assert_same(read_by_tool(tool, tmp_path / "dcp", tmp_path), state)


def test_shards_that_two_ranks_load_from_us_and_save_again(tool, tmp_path):
    state = {"rows": torch.rand(101, 30), "columns": torch.rand(60, 51), "whole": torch.rand(3)}
    source = saved(state, tmp_path / "state.pt")
    tool("convert", source, tmp_path / "ours", "--format", "dcp", "--max-file-size", "7KB")
    tool("run", "-n", 2, sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path)

    (tmp_path / "shards" / "shards.json").write_text('{"ranks": 2}')
    assert_same(read_by_tool(tool, tmp_path / "shards", tmp_path), state)
    assert_same(read_by_tool(tool, tmp_path / "alone", tmp_path), state | {"step": 5})
    assert 'different values of "step"' in tool("inspect", tmp_path / "disagree", status=2).stderr
    assert tool.json("verify", tmp_path / "shards")["records_shapes"] is False
    min((tmp_path / "shards").glob("*.safetensors")).unlink()
    assert "cover" in tool("verify", tmp_path / "shards", status=1).stderr


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_keep_their_types(tool, tmp_path, protocol):
    state = plain_values() | other_values() | {"lists": collections.defaultdict(list, a=[1])}
    path = saved(state, tmp_path / "state.pt", pickle_protocol=protocol)
    assert_same(read_by_tool(tool, path, tmp_path), state)


def test_views_of_shared_storage(tool, tmp_path):
    base = torch.rand(6, 50, 700)
    annotated = torch.rand(2)
    annotated.note = "kept out of the way"
    state = {
        "base": base,
        "again": base,
        "row": base[3],
        "stepped": base[1::2, ::7, 5::3],
        "permuted": base.permute(2, 0, 1),
        "column": base[:, :, 9],
        "expanded": base[0, :, :1].expand(4, 50, 9),
        "windows": base.view(-1)[:100].unfold(0, 10, 3),
        "channels_last": torch.rand(2, 3, 4, 5).half().to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.rand(2, 2)),
        "annotated": annotated,
        "module": torch.nn.BatchNorm1d(3).state_dict(keep_vars=True),
    }
    assert_same(read_by_tool(tool, saved(state, tmp_path / "views.pt"), tmp_path), state)


def test_a_transposed_tensor_larger_than_a_slab(tool, tmp_path):
    state = torch.arange(2100 * 2100, dtype=torch.int32).view(2100, 2100).T
    assert_same(read_by_tool(tool, saved(state, tmp_path / "large.pt"), tmp_path), state)


def test_zip64_fields_from_another_writer(tool, tmp_path, monkeypatch):
    state = {"a": torch.rand(50), "b": torch.rand(60)}
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with (
        zipfile.ZipFile(saved(state, tmp_path / "small.pt")) as small,
        zipfile.ZipFile(tmp_path / "wide.pt", "w") as wide,
    ):
        for name in small.namelist():
            wide.writestr(name, small.read(name))
    assert_same(read_by_tool(tool, tmp_path / "wide.pt", tmp_path), state)


def test_a_file_saved_without_crcs_is_read_and_says_so(tool, tmp_path):
    state = {"a": torch.rand(5)}
    torch.serialization.set_crc32_options(False)
    try:
        path = saved(state, tmp_path / "state.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read_by_tool(tool, path, tmp_path), state)
    assert tool.json("verify", path)["checksums"] is False


def test_a_safetensors_file_under_any_name(tool, tmp_path):
    state = random_tensors(SAFETENSORS_DTYPES)
    save_file(state, tmp_path / "weights")
    assert_same(read_by_tool(tool, tmp_path / "weights", tmp_path), state)


@pytest.fixture
def hub_folder(tmp_path):
    """Three files of one tensor each, as links into a cache, and their index."""
    folder = tmp_path / "hub"
    folder.mkdir()
    state = {name: torch.rand(2, 3) for name in ("a.weight", "a.bias", "größe")}
    files = {name: f"model-0000{i}-of-00003.safetensors" for i, name in enumerate(state, 1)}
    for name, file in files.items():
        save_file({name: state[name]}, tmp_path / f"blob-{name}")
        (folder / file).symlink_to(f"../blob-{name}")
    index = json.dumps({"metadata": {}, "weight_map": files}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index, "utf-8-sig", newline="\r\n")
    return folder, state


def test_a_hub_folder_follows_its_index(tool, tmp_path, hub_folder):
    folder, state = hub_folder
    save_file({"a.weight": torch.zeros(1)}, folder / "consolidated.safetensors")
    assert_same(read_by_tool(tool, folder, tmp_path), state)


def test_a_hub_folder_without_an_index(tool, tmp_path, hub_folder):
    folder, state = hub_folder
    (folder / "model.safetensors.index.json").unlink()
    assert_same(read_by_tool(tool, folder, tmp_path), state)

    shutil.copy(tmp_path / "blob-a.bias", folder / "other.safetensors")
    assert '"a.bias" is also in' in tool("inspect", folder, status=2).stderr
    (folder / "model-00003-of-00003.safetensors").unlink()
    assert "lacks file 3 of its 3" in tool("inspect", folder, status=2).stderr


@pytest.mark.parametrize(
    "names",
    [
        ["model-1-of-2", "model-2-of-2"],
        ["model-0001-of-0002", "model-0002-of-0002"],
        ["1-of-2", "2-of-2"],
        ["reward-best-of-8"],
        ["gpt2-of-8"],
    ],
)
def test_a_series_may_be_numbered_in_any_width(tool, tmp_path, names):
    for name in names:
        save_file({name: torch.zeros(1)}, tmp_path / f"{name}.safetensors")
    assert tool.json("verify", tmp_path)["tensors"] == len(names)
    if len(names) > 1:
        (tmp_path / f"{names[0]}.safetensors").unlink()
        assert "lacks file 1 of its 2" in tool("verify", tmp_path, status=1).stderr


def test_a_hub_folder_with_a_lost_or_wrong_file(tool, tmp_path, hub_folder):
    folder, _ = hub_folder
    save_file({"another": torch.zeros(1)}, tmp_path / "blob-a.bias")
    assert 'the index puts "a.bias" in' in tool("verify", folder, status=1).stderr
    (tmp_path / "blob-a.bias").unlink()
    assert "model-00002-of-00003.safetensors" in tool("verify", folder, status=1).stderr


def test_a_hub_folder_of_torch_save_files(tool, tmp_path):
    state = {"a": torch.rand(2), "b": torch.rand(3)}
    for name, tensor in state.items():
        saved({name: tensor}, tmp_path / f"{name}.bin")
    index = {"weight_map": {name: f"{name}.bin" for name in state}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert_same(read_by_tool(tool, tmp_path, tmp_path), state)
