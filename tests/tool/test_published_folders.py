"""Folders as hubs hold them: with variants, with a trainer's files, or cloned without Git LFS."""

import hashlib
import json
import resource

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from states import assert_same, read_by_tool, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

MAIN = {"a": torch.rand(2, 3), "b": torch.rand(5)}
HALF = {name: tensor.half() for name, tensor in MAIN.items()}
UNET = "diffusion_pytorch_model"


def publish(folder, state, pattern, index=None):
    """One file or, if the pattern has a place for a number, one for each tensor."""
    folder.mkdir(exist_ok=True)
    files = {name: pattern.format(f"-0000{i}-of-00002") for i, name in enumerate(state, 1)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in state.items() if files[name] == file}
        (saved if file.endswith(".bin") else save_file)(part, folder / file)
    if index:
        (folder / index).write_text(json.dumps({"weight_map": files}))


MAINS = [
    [f"{UNET}.safetensors"],
    [f"{UNET}.bin"],
    [f"{UNET}{{}}.safetensors"],
    [f"{UNET}{{}}.safetensors", f"{UNET}.safetensors.index.json"],
    [f"{UNET}{{}}.bin", f"{UNET}.bin.index.json"],
]
VARIANTS = [
    [f"{UNET}.fp16.safetensors"],
    [f"{UNET}.small.bin"],
    [f"{UNET}.fp16{{}}.safetensors", f"{UNET}.safetensors.index.fp16.json"],
    [f"{UNET}{{}}.fp16.safetensors", f"{UNET}.safetensors.fp16.index.json"],
    [f"{UNET}.fp16{{}}.bin", f"{UNET}.bin.index.fp16.json"],
]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("main", MAINS)
def test_a_variant_is_read_only_if_it_is_alone_or_named(tool, tmp_path, main, variant):
    folder = tmp_path / "unet"
    publish(folder, HALF, *variant)
    assert_same(read_by_tool(tool, folder, tmp_path), HALF)
    publish(folder, MAIN, *main)
    assert_same(read_by_tool(tool, folder, tmp_path), MAIN)
    assert_same(read_by_tool(tool, folder / variant[-1], tmp_path), HALF)


@pytest.mark.parametrize(
    ("main", "other"),
    [
        ("pytorch_model.bin", "model.fp16.safetensors"),
        ("pytorch_model.bin", "training_args.bin"),
        ("adapter_model.bin", "optimizer.bin"),
        ("sd-v1.5.safetensors", "sd-v1.5.fp16.safetensors"),
        ("model.safetensors{}.safetensors", "training_args.bin"),
    ],
)
def test_the_main_weights_among_other_files(tool, tmp_path, main, other):
    publish(tmp_path / "hub", MAIN, main)
    publish(tmp_path / "hub", HALF, other)
    assert_same(read_by_tool(tool, tmp_path / "hub", tmp_path), MAIN)


@pytest.mark.parametrize("names", [("model.encoder", "model.decoder"), ("layer", "layer.1")])
def test_parts_with_dots_in_their_names_are_all_read(tool, tmp_path, names):
    for name, key in zip(names, MAIN, strict=True):
        publish(tmp_path / "hub", {key: MAIN[key]}, f"{name}.safetensors")
    assert_same(read_by_tool(tool, tmp_path / "hub", tmp_path), MAIN)


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_guess_is_made_between_two_variants(tool, tmp_path, variant):
    publish(tmp_path, HALF, *variant)
    publish(tmp_path, MAIN, f"{UNET}.non_ema.safetensors")
    assert "; name the " in tool("verify", tmp_path, status=2).stderr


def test_a_variant_does_not_hide_a_lost_main_file(tool, tmp_path):
    publish(tmp_path, MAIN, "model{}.safetensors")
    publish(tmp_path, HALF, "model.fp16{}.safetensors")
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert "lacks file 2 of its 2" in tool("verify", tmp_path, status=1).stderr


def write_in_format(tool, folder, name):
    if name == "dcp":
        dcp.save(MAIN, checkpoint_id=folder, no_dist=True)
    elif name == "shardkit":
        tool("convert", saved(MAIN, folder.with_suffix(".pt")), folder)
    else:
        publish(folder, MAIN, *name)


@pytest.mark.parametrize("name", ["dcp", "shardkit", *MAINS])
def test_a_git_lfs_pointer_in_the_place_of_any_file(tool, tmp_path, name):
    folder = tmp_path / "clone"
    write_in_format(tool, folder, name)
    tool("verify", folder)
    for file in list(folder.iterdir()):
        data = file.read_bytes()
        file.write_text(
            "version https://git-lfs.github.com/spec/v1\n"
            f"oid sha256:{hashlib.sha256(data).hexdigest()}\nsize {len(data)}\n"
        )
        for path in (folder, file):
            error = tool("verify", path, status=2).stderr
            assert f'{file.name}" is a Git LFS pointer' in error
            assert "git lfs pull" in error
        file.write_bytes(data)


@pytest.mark.parametrize("name", ["shardkit", "dcp", "safetensors"])
def test_more_files_than_a_process_may_open(tool, tmp_path, name):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))

    source = saved({str(i): torch.rand(300) for i in range(70)}, tmp_path / "state.pt")
    folder = tmp_path / "many"
    tool("convert", source, folder, "--format", name, "--max-file-size", "2kB")
    assert len(list(folder.iterdir())) > 60
    tool("verify", folder, preexec_fn=limit)
    tool("convert", folder, tmp_path / "copy", preexec_fn=limit)
    tool("diff", folder, folder, preexec_fn=limit)
    tool("diff", source, tmp_path / "copy")
