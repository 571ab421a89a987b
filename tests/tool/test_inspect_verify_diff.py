"""What `inspect`, `verify` and `diff` say, and how."""

import json
import os
import pty
import resource
import struct
import subprocess

import pytest
import torch
from states import SAMPLES, expected, sample, saved


def test_inspect_draws_a_tree(tool, tmp_path):
    state = {"model": {"w": torch.zeros(512, 3), "ids": torch.arange(2)}, "groups": [{"lr": 0.5}]}
    saved(state, tmp_path / "state.pt")
    assert tool("inspect", "state.pt", cwd=tmp_path).stdout.splitlines() == [
        "state.pt: torch, 2 tensors (6.0 KiB), 1 other value",
        "├─ model",
        "│  ├─ w      float32  [512, 3]  6.0 KiB  whole",
        "│  └─ ids    int64    [2]       16 B     whole",
        "└─ groups",
        "   └─ 0",
        "      └─ lr  0.5",
    ]


def test_inspect_as_json(tool):
    report = tool.json("inspect", sample("dcp-2.6"))
    state = expected("dcp-2.6")
    assert report["format"] == "dcp"
    assert report["bytes"] == sum(tensor.nbytes for tensor in state["model"].values())
    tensors = {entry["name"]: entry for entry in report["tensors"]}
    assert {name: (t["dtype"], t["shape"], t["bytes"]) for name, t in tensors.items()} == {
        f"model.{name}": (str(t.dtype).removeprefix("torch."), list(t.shape), t.nbytes)
        for name, t in state["model"].items()
    }
    sharding = {name: (t["shards"], t["sharded_dims"]) for name, t in tensors.items()}
    assert sharding["model.embed.weight"] == (3, [0])
    assert sharding["model.attn.weight"] == (3, [1])
    assert sharding["model.scale"] == (1, [])
    assert {"name": "trainer.betas", "type": "tuple", "value": [0.9, 0.95]} in report["values"]
    assert "3 shards along dim 1" in tool("inspect", sample("dcp-2.6")).stdout


def test_names_cannot_steer_the_terminal(tool, tmp_path):
    name = "é🏃\x1b[2J\x9b1m\u202e\n\x7f"
    path = saved({name: torch.zeros(1), "text": name, "\ud800": float("inf")}, tmp_path / "a.pt")
    other = saved({name: {name: range(3)}}, tmp_path / "b.pt")
    empty = saved({}, tmp_path / "c.pt")
    for result in (
        tool("inspect", path),
        tool("inspect", path, "--json"),
        tool("diff", path, empty, status=1),
        tool("convert", other, tmp_path / "refused", status=2),
    ):
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
    assert "é🏃\\x1b[2J\\u009b1m\\u202e\\x0a\\x7f" in tool("inspect", path).stdout
    report = tool.json("inspect", path)
    assert report["tensors"][0]["name"] == name
    assert [entry["value"] for entry in report["values"]] == [name, "inf"]


def test_verify_says_whether_there_were_checksums(tool, tmp_path):
    assert "all checksums match" in tool("verify", sample("dcp-2.1")).stdout
    for name, checksums in (("native", True), ("a.pt", True), ("a.safetensors", False)):
        tool("convert", sample("dcp-2.1"), tmp_path / name)
        report = tool.json("verify", tmp_path / name)
        assert (report["ok"], report["tensors"], report["checksums"]) == (True, 9, checksums)


def test_diff_sees_through_formats_and_sharding(tool, tmp_path):
    source = sample("dcp-2.1")
    assert tool.json("diff", source, SAMPLES / "dcp-2.1" / "expected.pt")["same"] is True
    selection = ("--exclude", "trainer", "--strip-prefix", "model")
    tool("convert", source, tmp_path / "model.safetensors", *selection)
    result = tool("diff", source, tmp_path / "model.safetensors", *selection)
    assert result.stdout == "same: 0 of 9 entries differ\n"
    assert "matches no key" in tool("diff", source, source, "--include=modle", status=2).stderr


def test_diff_measures_each_tensor(tool, tmp_path):
    nan, weight = float("nan"), torch.rand(3, 1_000_000)
    changed = weight.clone()
    changed[0, 5] += 0.25
    changed[-1, -1] -= 0.5
    pairs = {
        "weight": (weight, changed),
        "same": (torch.tensor([nan, 0.0, float("inf")]), torch.tensor([-nan, -0.0, float("inf")])),
        "nan": (torch.tensor([1.0]), torch.tensor([nan])),
        "long": (torch.tensor([2**62]), torch.tensor([2**62 + 1])),
        "complex": (torch.tensor([0j]), torch.tensor([3 + 4j])),
        "dtype": (torch.ones(2), torch.ones(2).half()),
        "shape": (torch.ones(2), torch.ones(2, 1)),
        "step": (1, 1.0),
    }
    first = saved({k: v[0] for k, v in pairs.items()} | {"old": 1}, tmp_path / "a.pt")
    second = saved({k: v[1] for k, v in pairs.items()} | {"new": 1}, tmp_path / "b.pt")
    report = tool.json("diff", first, second, status=1)
    assert {
        d["name"]: (d["kind"], d["largest_difference"], d["changed_elements"])
        for d in report["differences"]
    } == {
        "weight": ("elements", (weight.double() - changed.double()).abs().max().item(), 2),
        "nan": ("elements", "inf", 1),
        "long": ("elements", 1, 1),
        "complex": ("elements", 5, 1),
        "dtype": ("dtype", 0, 0),
        "shape": ("shape", None, None),
        "step": ("value", None, None),
        "old": ("only_first", None, None),
        "new": ("only_second", None, None),
    }
    text = tool("diff", first, second, status=1).stdout
    assert "largest difference 0.5; 2 of 3000000 elements changed" in text
    assert "float32 [2] vs float32 [2, 1]" in text
    tool("diff", first, second, "--include=dtype", "--tolerance=1", status=1)
    tool("diff", first, second, "--include=dtype", "--ignore-dtypes")
    near = ("--include=weight", "--include=dtype", "--ignore-dtypes")
    tool("diff", first, second, *near, "--tolerance=0.51")
    tool("diff", first, second, *near, "--tolerance=0.49", status=1)


def test_the_progress_bar_is_for_terminals_only(tool):
    assert tool("verify", sample("dcp-2.1")).stderr == ""
    screen, terminal = pty.openpty()
    subprocess.run(
        [tool.path, "verify", sample("dcp-2.1")],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        env={"TERM": "xterm"},
        check=True,
    )
    drawn = os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"verify [" in drawn
    assert drawn.endswith(b"\r\x1b[K")


def test_a_tensor_larger_than_the_memory_allowed(tool, tmp_path):
    size = 300 << 20
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
    source = tmp_path / "large.safetensors"
    source.write_bytes(struct.pack("<Q", len(header)) + header.encode())
    os.truncate(source, source.stat().st_size + size)

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (256 << 20, 256 << 20))

    tool("convert", source, tmp_path / "large.pt", preexec_fn=limit)
    tool("verify", tmp_path / "large.pt", preexec_fn=limit)
    tool("diff", source, tmp_path / "large.pt", preexec_fn=limit)
    (tmp_path / "large.pt").unlink()


@pytest.mark.parametrize("command", ["run", "inspect", "verify", "diff", "convert"])
def test_help_and_wrong_usage(tool, command):
    assert command in tool(status=2).stderr
    assert f"shardkit {command}" in tool(command, "--help").stdout
    assert "is required" in tool(command, status=2).stderr


def test_an_error_is_json_too(tool, tmp_path):
    assert "does not exist" in tool.json("inspect", tmp_path / "absent", status=2)["error"]
    assert "is required" in tool.json("verify", status=2)["error"]
    assert "--fast" in tool.json("diff", "a", "b", "--fast", status=2)["error"]


def test_inspect_shows_the_writer_and_the_metrics_that_convert_keeps(tool, tmp_path):
    first = SAMPLES.parent / "version1"
    assert tool.json("inspect", first)["writer"] is None
    tool("convert", first, tmp_path / "copy")
    release = tool("--version").stdout.strip()
    report = tool.json("inspect", tmp_path / "copy")
    assert (report["writer"], report["metrics"]) == (release, {"loss": 2.5})
    lines = tool("inspect", tmp_path / "copy").stdout.splitlines()
    assert lines[0].endswith(f"written by {release}")
    assert lines[1] == 'metrics: {"loss": 2.5}'
