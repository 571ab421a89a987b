"""Damaged, hostile and unsupported files give an error that names the cause."""

import argparse
import json
import os
import pickle
import struct
import tarfile
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from states import assert_same, copy_of_sample, expected, read_by_tool, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


class MakesAFolder:
    """Shows whether a pickle was run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def damage_report(tool, path):
    report = tool.json("verify", path, status=1)
    assert (report["ok"], report["damaged"]) == (False, True)
    return report["error"]


def refusal(tool, path):
    """Why `verify` cannot tell whether a checkpoint is sound."""
    report = json.loads(tool("verify", path, "--json", status=2).stdout)
    assert (report["path"], report["ok"], report["damaged"]) == (str(path), False, False)
    return report["error"]


def with_edited_metadata(folder, edit):
    path = copy_of_sample("dcp-2.6", folder)
    metadata = pickle.loads((path / ".metadata").read_bytes())
    edit(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    return path


def place_of(metadata, key, row):
    return next(
        info
        for index, info in metadata.storage_data.items()
        if index.fqn == key and index.offset[0] == row
    )


def test_a_flipped_bit_names_the_file_and_the_tensor(tool, tmp_path):
    path = copy_of_sample("dcp-2.14", tmp_path)
    data = bytearray((path / "__1_0.distcp").read_bytes())
    data[data.index(expected("dcp-2.14")["model"]["embed.weight"][-1].numpy().tobytes())] ^= 1
    (path / "__1_0.distcp").write_bytes(data)

    error = damage_report(tool, path)
    assert all(part in error for part in ("__1_0.distcp", '"model.embed.weight"', "CRC-32"))
    tool("convert", path, tmp_path / "out", "--format", "dcp", status=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("harm", "reason"),
    [(os.unlink, "No such file"), (lambda file: os.truncate(file, 3000), "cut short")],
)
def test_a_missing_or_short_data_file(tool, tmp_path, harm, reason):
    path = copy_of_sample("dcp-2.1", tmp_path)
    harm(path / "__1_0.distcp")
    error = damage_report(tool, path)
    assert "__1_0.distcp" in error
    assert reason in error


def test_what_the_system_refuses_is_not_damage(tool, tmp_path):
    path = copy_of_sample("dcp-2.1", tmp_path)
    (path / "__1_0.distcp").unlink()
    (path / "__1_0.distcp").symlink_to("__1_0.distcp")
    assert "Too many levels of symbolic links" in refusal(tool, path)


def test_a_dcp_folder_without_its_index(tool, tmp_path):
    path = copy_of_sample("dcp-2.1", tmp_path)
    (path / ".metadata").unlink()
    assert "no .metadata" in damage_report(tool, path)


def test_chunks_that_do_not_cover_a_tensor(tool, tmp_path):
    path = with_edited_metadata(
        tmp_path, lambda m: m.state_dict_metadata["model.embed.weight"].chunks.pop()
    )
    error = damage_report(tool, path)
    assert '"model.embed.weight"' in error
    assert "cover" in error


def test_an_index_that_points_at_another_item(tool, tmp_path):
    def edit(metadata):
        first, second = (place_of(metadata, "model.embed.weight", row) for row in (0, 4))
        vars(second).update(vars(first))

    assert "overlap" in damage_report(tool, with_edited_metadata(tmp_path, edit))


def test_an_index_that_gives_another_dtype(tool, tmp_path):
    def edit(metadata):
        metadata.state_dict_metadata["model.embed.weight"].properties.dtype = torch.int32

    assert "but found float32" in damage_report(tool, with_edited_metadata(tmp_path, edit))


def test_a_compressed_dcp_item(tool, tmp_path):
    def edit(metadata):
        place_of(metadata, "model.embed.weight", 0).transform_descriptors = ["stream.zstd/1"]

    assert "stream.zstd/1" in refusal(tool, with_edited_metadata(tmp_path, edit))


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{tmp}/outside"])
def test_a_file_name_that_leaves_the_folder(tool, tmp_path, name):
    name = name.format(tmp=tmp_path)
    save_file({"w": torch.zeros(1)}, tmp_path / "outside")
    (tmp_path / "hub").mkdir()
    index = json.dumps({"weight_map": {"w": name}})
    (tmp_path / "hub" / "model.safetensors.index.json").write_text(index)
    assert "leaves the checkpoint's folder" in damage_report(tool, tmp_path / "hub")

    def edit(metadata):
        place_of(metadata, "model.embed.weight", 0).relative_path = name

    assert "leaves the" in damage_report(tool, with_edited_metadata(tmp_path, edit))


def test_no_pickle_is_run(tool, tmp_path):
    trap = MakesAFolder(tmp_path / "ran")
    dcp.save({"trap": trap}, checkpoint_id=tmp_path / "item", no_dist=True)
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / ".metadata").write_bytes(pickle.dumps(trap, protocol=0))
    (tmp_path / "index").mkdir()
    (tmp_path / "index" / ".metadata").write_bytes(pickle.dumps(trap))
    for path in (
        saved(trap, tmp_path / "root.pt"),
        saved({"a": [{trap: 1}]}, tmp_path / "key.pt"),
        saved([trap], tmp_path / "older.pt", _use_new_zipfile_serialization=False),
        tmp_path / "item",
        tmp_path / "index",
    ):
        assert '"posix.mkdir"' in tool("convert", path, tmp_path / "copy", status=2).stderr
    tensor = torch.zeros(1)
    tensor.trap = trap
    tool("verify", saved(tensor, tmp_path / "attribute.pt"))
    tool("verify", with_edited_metadata(tmp_path, lambda m: setattr(m, "extra", trap)))
    assert '"posix.mkdir"' in damage_report(tool, tmp_path / "text")
    assert "posix.mkdir" in tool("inspect", tmp_path / "key.pt").stdout
    assert not (tmp_path / "ran").exists()


def test_an_unknown_class_can_be_left_out(tool, tmp_path):
    model = {"model": {"w": torch.rand(3)}}
    path = saved(model | {"args": argparse.Namespace(lr=1)}, tmp_path / "state.pt")
    error = tool("convert", path, tmp_path / "copy", status=2).stderr
    assert '"args" is pickled with "argparse.Namespace"' in error
    assert_same(read_by_tool(tool, path, tmp_path, "--exclude", "args"), model)
    assert 'unknown class("argparse.Namespace")' in tool("inspect", path).stdout
    assert '"args" is pickled with' in tool("diff", path, path, status=2).stderr
    assert tool.json("diff", path, path, "--exclude", "args")["same"] is True


def nested(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nested(150, 1), "limit of 100"),
        (cycle, "contains itself"),
        (lambda: nested(40, 10), "expand past the limit"),
        (lambda: torch.zeros(1).expand(2**40), "expands a storage"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (lambda: torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
    ],
)
def test_what_torch_save_can_hold_and_we_cannot(tool, tmp_path, make, reason):
    path = saved({"x": make()}, tmp_path / "state.pt")
    assert reason in tool("convert", path, tmp_path / "copy", status=2).stderr


def test_other_containers(tool, tmp_path):
    (tmp_path / "first.pt").write_bytes(pickle.dumps(1))
    with tarfile.open(tmp_path / "oldest.pth", "w") as oldest:
        oldest.add(tmp_path / "first.pt")
    assert "tar archive" in refusal(tool, tmp_path / "oldest.pth")
    assert "name the one torch.save file" in refusal(tool, tmp_path)

    with zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr("archive/data.pkl", pickle.dumps(1))
    assert "compressed" in refusal(tool, tmp_path / "packed.pt")

    (tmp_path / "huge.safetensors").write_bytes(struct.pack("<Q", 2**40) + b"{}")
    assert "the limit is 100000000" in damage_report(tool, tmp_path / "huge.safetensors")

    (tmp_path / "notes.txt").write_text("no checkpoint")
    assert "no format" in damage_report(tool, tmp_path / "notes.txt")
    assert "does not exist" in refusal(tool, tmp_path / "absent")
