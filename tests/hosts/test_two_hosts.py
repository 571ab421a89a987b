"""Jobs of two hosts with two ranks each, started by torchrun."""

import signal
import subprocess
import sys

import pytest
import torch
import train
from hosts import ROOT, TOOL, two_hosts, wait_until

import shardkit.checkpoint as dcp

GPT = [ROOT / "build/release/bin/train_gpt", __file__, "--sample=0"]
SHAPE = ["--layers=2", "--heads=2", "--context=8", "--batch=5"]

FAULTS = {
    "killed": lambda host: host.signal(signal.SIGKILL),
    "frozen": lambda host: host.signal(signal.SIGSTOP),
    "cut off": lambda host: host.ip("link set cable down"),
}


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path) as made:
        yield made


def assert_like_one_process(folder, *options):
    subprocess.run([*GPT, *SHAPE, *options, f"--save={folder}-alone"], check=True)
    # The keys' biases have no true gradient, so Adam magnifies its rounding errors.
    subprocess.run([TOOL, "diff", folder, f"{folder}-alone", "--tolerance=1e-3"], check=True)


def saved_step(folder):
    state = {"step": 0}
    dcp.load(state, checkpoint_id=folder)
    return state["step"]


def lose_the_second_host(hosts, fault, folder, *command):
    for host in hosts:
        host.torchrun(2, *command, SHARDKIT_TIMEOUT="10")
    wait_until(lambda: (folder / "manifest.json").exists() or hosts[0].launcher.poll())
    FAULTS[fault](hosts[1])
    output = hosts[0].finish(failing=True)
    assert "ranks 2, 3 died, froze or cannot be reached" in output, output
    hosts[1].signal(signal.SIGKILL)
    return saved_step(folder)


def test_cpp_trains_and_each_byte_crosses_once_a_host(hosts, tmp_path):
    sent = {}
    for transport in ("auto", "c10d"):
        before = hosts[0].bytes_sent()
        options = ["--width=256", "--steps=3"]
        for host in hosts:
            save = f"--save={tmp_path / transport}"
            host.torchrun(2, *GPT, *SHAPE, *options, save, SHARDKIT_TRANSPORT=transport)
        outputs = [host.finish() for host in hosts]
        assert f"transport {'shm+c10d' if transport == 'auto' else 'c10d'}" in outputs[0]
        sent[transport] = hosts[0].bytes_sent() - before
        assert_like_one_process(tmp_path / transport, *options)
    # Over c10d alone, each of the other host's two ranks gets a copy of its own.
    assert sent["auto"] / sent["c10d"] == pytest.approx(0.5, abs=0.05)


def test_int8_sends_a_quarter_of_the_bytes_between_hosts_and_learns_as_much(hosts, tmp_path):
    sent, losses = [], []
    for number, options in enumerate([[], ["--int8"]]):
        before, log = hosts[0].bytes_sent(), tmp_path / f"losses{number}"
        for host in hosts:
            host.torchrun(2, *GPT, *SHAPE, "--width=256", "--steps=5", f"--log={log}", *options)
        for host in hosts:
            host.finish()
        sent.append(hosts[0].bytes_sent() - before)
        losses.append(float(log.read_text().split()[-1]))
    assert sent[1] / sent[0] < 0.28
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_cpp_names_a_lost_host_and_resumes_without_it(hosts, tmp_path, fault):
    folder = tmp_path / "run"
    endless = ["--width=16", "--steps=1000000", f"--save={folder}", "--save-every=3"]
    steps = lose_the_second_host(hosts, fault, folder, *GPT, *SHAPE, *endless) + 3
    hosts[0].torchrun(1, *GPT, f"--resume={folder}", f"--save={folder}", f"--steps={steps}")
    hosts[0].finish()
    assert_like_one_process(folder, "--width=16", f"--steps={steps}")


def test_python_names_a_lost_host_and_resumes_without_it(hosts, tmp_path):
    folder = tmp_path / "run"
    script = [sys.executable, train.__file__, folder]
    steps = lose_the_second_host(hosts, "cut off", folder, *script, "endless") + 2
    hosts[0].torchrun(1, *script, 2)
    hosts[0].finish()

    plain = train.make()
    optimizer = train.make_optimizer(plain)
    for step in range(steps):
        train.train_step(plain, optimizer, step)
    state = {"model": train.make().state_dict(), "step": 0}
    dcp.load(state, checkpoint_id=folder)
    assert state["step"] == steps
    torch.testing.assert_close(state["model"], plain.state_dict())
