import os
import pty
import random
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TOOL = os.environ.get("SHARDKIT_TOOL", ROOT / ".venv/bin/shardkit")
TRAINER = os.environ.get("SHARDKIT_TRAIN_GPT", ROOT / "build/release/bin/train_gpt")
# Neither 2 nor 3 ranks divide the batch.
TINY = ["--layers", 2, "--width", 16, "--heads", 2, "--context", 8, "--batch", 5]
TEXT = Path(__file__)


def run(*command, status=0, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    result = subprocess.run(list(map(str, command)), text=True, timeout=120, check=False, **options)
    assert result.returncode == status, f"{result.stdout}\n{result.stderr}"
    return result


def train(ranks, *arguments, **options):
    return run(TOOL, "run", "-n", ranks, TRAINER, *arguments, **options)


def error_of_every_rank(*arguments):
    lines = train(2, *arguments, status=1).stderr.splitlines()
    errors = [line for line in lines if not line.startswith("shardkit: run: ")]
    assert len(errors) == 2 and errors[0] == errors[1], lines
    assert not any("stopping" in line or "signal" in line for line in lines)
    return errors[0]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Checkpoints of one run on two ranks, named by their steps."""
    folder = tmp_path_factory.mktemp("runs")
    for steps in (10, 20):
        train(2, TEXT, *TINY, "--steps", steps, "--save", folder / str(steps), "--save-every", 4)
    return folder


def test_a_resume_on_the_same_ranks_is_exact(runs, tmp_path):
    train(2, TEXT, "--resume", runs / "10", "--steps", 20, "--save", tmp_path)
    run(TOOL, "diff", runs / "20", tmp_path)


@pytest.mark.parametrize(("ranks", "transport"), [(1, "shm"), (3, "shm"), (3, "c10d")])
def test_a_resume_on_other_ranks_carries_on_the_same_run(runs, tmp_path, ranks, transport):
    arguments = [TEXT, "--resume", runs / "10", "--steps", 20, "--save", tmp_path, "--sample", 5]
    result = train(ranks, *arguments, env={**os.environ, "SHARDKIT_TRANSPORT": transport})
    assert f"transport {transport}" in result.stdout
    # The keys' biases have no true gradient, so Adam magnifies its rounding errors.
    run(TOOL, "diff", runs / "20", tmp_path, "--tolerance", 1e-3)


def test_torchrun_starts_the_same_run(runs, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    run(*torchrun, *address, TRAINER, TEXT, *TINY, "--steps", 10, "--save", tmp_path)
    run(TOOL, "diff", runs / "10", tmp_path, "--tolerance", 1e-3)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "Is a directory"),
        (Path.touch, "is empty"),
        (
            lambda path: path.write_text("x" * 89),
            "only 89 bytes, but a context of 8 needs at least 90",
        ),
    ],
    ids=["missing", "folder", "empty", "short"],
)
def test_an_unusable_text_is_one_error_on_every_rank(tmp_path, make, expected):
    text = tmp_path / "input.txt"
    make(text)
    error = error_of_every_rank(text, *TINY)
    assert expected in error and str(text) in error


@pytest.mark.parametrize("damage", ["flipped", "truncated", "deleted", "manifest"])
def test_a_damaged_checkpoint_is_one_error_on_every_rank(runs, tmp_path, damage):
    folder = shutil.copytree(runs / "10", tmp_path / "copy")
    file = folder / "manifest.json" if damage == "manifest" else max(folder.glob("*.safetensors"))
    data = bytearray(file.read_bytes())
    file.unlink()
    if damage == "flipped":
        data[-1] ^= 1
        file.write_bytes(data)
    elif damage != "deleted":
        file.write_bytes(data[: len(data) // 2])
    assert file.name in error_of_every_rank(TEXT, "--resume", folder)


def test_a_resume_refuses_another_recipe(runs):
    assert "excludes" in error_of_every_rank(TEXT, "--resume", runs / "10", "--heads", 1)


def test_a_sample_cannot_steer_the_terminal(tmp_path):
    text = tmp_path / "noise"
    text.write_bytes(random.Random(0).randbytes(90))
    arguments = [text, *TINY, "--steps", 0, "--sample", 1000, "--prompt", "é\x1b[2J\x9b"]
    output = run(TRAINER, *arguments, env={**os.environ, "LC_ALL": "C.UTF-8"}).stdout
    assert "é\\x1b[2J\\xc2\\x9b" in output
    assert all(c in "\n\t" or " " <= c < "\x7f" or c >= "\xa0" for c in output)


def test_only_a_terminal_gets_a_progress_bar():
    arguments = [TRAINER, TEXT, *TINY, "--steps", 3, "--sample", 0]
    assert run(*arguments).stderr == ""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        run(*arguments, stderr=stderr)
        os.set_blocking(screen, False)
        assert b"1/3" in shown.read(4096)


def test_the_demo_fails_if_the_resumed_model_differs(tmp_path):
    # A trainer whose resumed runs take one step more than they are asked to.
    faulty = tmp_path / "trainer"
    faulty.write_text(
        "#!/usr/bin/env bash\n"
        f'[[ $1 == --resume ]] && set -- "${{@:1:3}}" $(($4 + 1)) "${{@:5}}"\n'
        f'exec {shlex.quote(str(TRAINER))} "$@"\n'
    )
    faulty.chmod(0o755)
    env = {**os.environ, "SHARDKIT_TRAIN_GPT": str(faulty), "SHARDKIT_DEMO_STEPS": "1"}
    result = run(ROOT / "examples/demo.sh", status=1, env=env)
    assert "the resumed model differs" in result.stderr
