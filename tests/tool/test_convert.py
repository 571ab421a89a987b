"""PyTorch, safetensors and transformers read what `shardkit convert` writes."""

import json
import resource
import signal
import subprocess
import time
import zipfile
from collections import deque

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from states import (
    FLOAT8,
    SAFETENSORS_DTYPES,
    SAMPLE_NAMES,
    assert_same,
    expected,
    plain_values,
    random_tensors,
    read_by_tool,
    sample,
    saved,
)
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_map

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")

FORMATS = ["shardkit", "dcp", "safetensors", "torch"]


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_load_needs_no_trust(tool, tmp_path, mmap):
    state = plain_values() | {"t": random_tensors([*SAFETENSORS_DTYPES, torch.complex128])}
    tool("convert", saved(state, tmp_path / "in.pt"), tmp_path / "native")
    tool("convert", tmp_path / "native", tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap), state)
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_stock_dcp_load_fills_a_template(tool, tmp_path, name):
    tool("convert", sample(name), tmp_path / "dcp", "--format", "dcp")
    state = tree_map(lambda x: torch.zeros_like(x) if torch.is_tensor(x) else None, expected(name))
    dcp.load(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert_same(state, expected(name))


def test_stock_dcp_restores_the_nesting_from_many_files(tool, tmp_path):
    state = {
        "a.b": [{"w": torch.rand(3, 40, 50)}, 5],
        "pair": (torch.rand(2), "x"),
        "dtypes": random_tensors([torch.bfloat16, torch.uint16, torch.complex128]),
    }
    source = saved(state | {"none": {}}, tmp_path / "in.pt")
    report = tool.json("convert", source, tmp_path / "dcp", "--format=dcp", "--max-file-size=8KiB")
    assert report["left_out"] == ["none"]
    assert max(file.stat().st_size for file in (tmp_path / "dcp").glob("*.distcp")) <= 8192
    dcp_to_torch_save(tmp_path / "dcp", tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt"), state)


def test_a_deque_passes_through_every_format_that_holds_values(tool, tmp_path):
    state = {"losses": deque([0.5, [1]], 5), "none": deque(), "past": deque([torch.ones(1)])}
    tool("convert", saved(state, tmp_path / "in.pt"), tmp_path / "native")
    manifest = (tmp_path / "native" / "manifest.json").read_text()
    assert '{"tagged":["collections.deque",{"tuple":[[0.5,[1]],5]}]}' in manifest
    tool("convert", tmp_path / "native", tmp_path / "dcp", "--format=dcp")
    filled = dict.fromkeys(state)
    dcp.load(filled, checkpoint_id=tmp_path / "dcp", no_dist=True)
    for found in (filled, *(read_by_tool(tool, tmp_path / n, tmp_path) for n in ("native", "dcp"))):
        assert_same(found, state)
        assert [queue.maxlen for queue in found.values()] == [5, None, None]
    part = read_by_tool(tool, tmp_path / "native", tmp_path, "--include=past.0")
    assert_same(part, {"past": {0: [torch.ones(1)]}})


def test_dcp_names_a_key_as_python_prints_it(tool, tmp_path):
    floats = [0.5, -0.0, 1e-4, 9.9e-5, 1e5, 1e15, 1e16, 1.2345678901234567e20, float("-inf")]
    keys = [*floats, 7, None, True, (), ("a",), (1, ('b "c"', 1e-4))]
    source = saved({"k": dict.fromkeys(keys, 1)}, tmp_path / "in.pt")
    tool("convert", source, tmp_path / "dcp", "--format=dcp")
    state = {"k": dict.fromkeys(keys)}
    dcp.load(state, checkpoint_id=tmp_path / "dcp", no_dist=True)
    assert list(read_by_tool(tool, tmp_path / "dcp", tmp_path)["k"]) == [str(key) for key in keys]


@pytest.mark.parametrize("key", [b"x", 2**70, 1j, ("it's",), torch.float32])
def test_dcp_refuses_a_key_that_it_would_not_find(tool, tmp_path, key):
    source = saved({"k": {key: 1}}, tmp_path / "in.pt")
    error = tool("convert", source, tmp_path / "dcp", "--format=dcp", status=2).stderr
    assert 'in "k" cannot be written as DCP names it' in error


def test_dcp_cannot_hold_keys_that_collide(tool, tmp_path):
    source = saved({"a.b": 1, "a": {"b": 2}}, tmp_path / "in.pt")
    assert '"a.b"' in tool("convert", source, tmp_path / "dcp", "--format=dcp", status=2).stderr


def test_safetensors_holds_the_tensors_and_the_rest_is_reported(tool, tmp_path):
    tensors = random_tensors(SAFETENSORS_DTYPES)
    source = saved(tensors | {"trainer": {"step": 3}}, tmp_path / "in.pt")
    result = tool("convert", source, tmp_path / "out.safetensors")
    assert_same(load_file(tmp_path / "out.safetensors"), tensors)
    assert 'no place for: "trainer.step"' in result.stderr

    source = saved({"z": torch.zeros(1, dtype=torch.complex128)}, tmp_path / "complex.pt")
    assert "complex128" in tool("convert", source, tmp_path / "z.safetensors", status=2).stderr


def test_from_pretrained_opens_a_training_checkpoints_model(tool, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    model = GPT2LMHeadModel(config).eval()
    state = {"model": model.state_dict(), "optimizer": {"moment": torch.zeros(3)}}
    dcp.save(state, checkpoint_id=tmp_path / "run", no_dist=True)
    hub = tmp_path / "hub"
    config.save_pretrained(hub)
    selection = ("--include", "model", "--strip-prefix", "model.")
    tool(
        "convert", tmp_path / "run", hub, "--format=safetensors", "--max-file-size=10kB", *selection
    )

    index = json.loads((hub / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in state["model"].values())
    assert all((hub / file).stat().st_size <= 10_000 for file in index["weight_map"].values())
    loaded, report = GPT2LMHeadModel.from_pretrained(hub, output_loading_info=True)
    assert not any(report.values())
    for name, tensor in loaded.state_dict().items():
        assert_same(tensor, state["model"][name])


STATE = {"model": {"a.w": 1, "a.b": 2, "ab": 3}, "models": [{"w": 4}, {"w": 5}], "step": 6}


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ("--include model", {"model": STATE["model"]}),
        ("--include model.a --exclude *.b", {"model": {"a.w": 1}}),
        ("--include step --include models.1", {"models": {1: {"w": 5}}, "step": 6}),
        ("--exclude model* ", {"step": 6}),
        ("--exclude models --strip-prefix model", {**STATE["model"], "step": 6}),
        ("--include model --strip-prefix model.a", {"w": 1, "b": 2, "model": {"ab": 3}}),
        ("--include models.0 --strip-prefix models.0.", {"w": 4}),
    ],
)
def test_selection(tool, tmp_path, options, wanted):
    source = saved(STATE, tmp_path / "in.pt")
    assert_same(read_by_tool(tool, source, tmp_path, *options.split()), wanted)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--include modle", '"modle" matches no key'),
        ("--exclude modle", '"modle" matches no key'),
        ("--strip-prefix mod", '"mod" matches no key'),
        ("--exclude *", "leaves nothing"),
        ("--strip-prefix model", 'two entries have the key "w"'),
        ("--dtype int8", "choose float16"),
        ("--dtype half", "choose float16"),
        ("--format hdf5", "choose shardkit"),
        ("--max-file-size 5parsecs", "not a size"),
        ("--max-file-size 1GB --format torch", "is one file"),
    ],
)
def test_options_that_cannot_be_met(tool, tmp_path, options, reason):
    source = saved({"model": {"w": 1}, "w": 2}, tmp_path / "in.pt")
    assert reason in tool("convert", source, tmp_path / "out", *options.split(), status=2).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
def test_casts_round_as_torch_does(tool, tmp_path, name):
    generator = torch.Generator().manual_seed(0)
    every_16 = torch.arange(-(2**15), 2**15).to(torch.int16)
    # Each float16 and bfloat16 boundary, and the floats just beside it.
    edges = (torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12)[:, None] + torch.tensor(
        [-1, 0, 1], dtype=torch.int32
    )
    doubles = torch.randn(9999, dtype=torch.float64, generator=generator)
    floats = {
        "float16": every_16.view(torch.float16),
        "bfloat16": every_16.clone().view(torch.bfloat16),
        "float32": edges.view(torch.float32),
        "float64": doubles * 10.0 ** torch.linspace(-50, 50, 9999, dtype=torch.float64),
    } | {str(dtype): torch.arange(256).to(torch.uint8).view(dtype) for dtype in FLOAT8}
    others = {"ids": torch.arange(3), "z": torch.ones(1, dtype=torch.complex64)}
    source = saved({"floats": floats, "others": others}, tmp_path / "in.pt")

    report = tool.json("convert", source, tmp_path / "out.pt", "--dtype", name)
    found = torch.load(tmp_path / "out.pt")
    assert_same(found["others"], others)
    overflowed = set()
    for key, tensor in floats.items():
        wanted, cast = tensor.to(getattr(torch, name)), found["floats"][key]
        assert torch.equal(cast.isnan(), wanted.isnan()), key
        assert_same(cast[~wanted.isnan()], wanted[~wanted.isnan()], key)
        if (wanted.isinf() & tensor.double().isfinite()).any():
            overflowed.add(f"floats.{key}")
    assert set(report["overflowed"]) == overflowed


@pytest.mark.parametrize("name", ["model.ckpt", "x.pth.tar", "x.safetensors/", "x.pt//"])
def test_a_misleading_ending_needs_a_format(tool, tmp_path, name):
    arguments = ("convert", sample("dcp-2.1"), f"{tmp_path}/{name}")
    assert "--format" in tool(*arguments, status=2).stderr
    assert not any(tmp_path.iterdir())
    assert tool.json(*arguments, "--format=shardkit")["format"] == "shardkit"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("first", FORMATS)
def test_nothing_is_ever_replaced(tool, tmp_path, first):
    tool("convert", sample("dcp-2.1"), tmp_path / "out", "--format", first)
    before = contents(tmp_path)
    for second in FORMATS:
        tool("convert", sample("dcp-2.6"), tmp_path / "out", "--format", second, status=2)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format_name", FORMATS)
def test_a_failed_write_gives_the_reason_and_leaves_nothing(tool, tmp_path, format_name):
    source = saved({"w": torch.zeros(10_000)}, tmp_path / "in.pt")
    result = tool(
        *("convert", source, tmp_path / "out", "--format", format_name),
        status=2,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )
    assert "File too large" in result.stderr
    assert list(contents(tmp_path)) == [source]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("option", ["--format=dcp", "--format=shardkit"])
def test_an_interrupted_copy_is_no_checkpoint_and_can_be_repeated(tool, tmp_path, option, number):
    source = saved({"long": torch.zeros(1).expand(2**30), "short": 1}, tmp_path / "in.pt")
    out = tmp_path / "out"
    with subprocess.Popen([tool.path, "convert", source, out, option]) as process:
        while process.poll() is None and not any(f.stat().st_size for f in out.glob("*")):
            time.sleep(0.001)
        process.send_signal(number)
    assert process.returncode == -number
    assert any(out.glob("*")) == (number == signal.SIGKILL)
    tool("inspect", out, status=2)
    tool("convert", source, out, option, "--include=short")
    assert read_by_tool(tool, out, tmp_path) == {"short": 1}
