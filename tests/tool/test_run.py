"""`shardkit run`, with real processes."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

PRELUDE = """
import json, os, signal, socket, sys, time
rank = int(os.environ["RANK"])
def say(value): os.write(1, (json.dumps(value) + "\\n").encode())
"""


def python(source):
    return [sys.executable, "-S", "-c", PRELUDE + source]


def said(text):
    return sorted(json.loads(line) for line in text.splitlines())


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def wait_for_state(pids, states):
    deadline = time.monotonic() + 30
    while not all(state_of(pid) in states for pid in pids):
        assert time.monotonic() < deadline, [state_of(pid) for pid in pids]
        time.sleep(0.01)


@contextlib.contextmanager
def job(tool, command, **options):
    """A job of two ranks that each begin by printing a process id."""
    with subprocess.Popen(
        [tool.path, "run", "-n", "2", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    ) as launcher:
        try:
            yield launcher, [int(launcher.stdout.readline()) for _ in range(2)]
        finally:
            launcher.kill()


def test_ranks_learn_their_place_and_rank_0_can_bind_the_port(tool):
    source = """
if rank == 0:
    socket.socket().bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
say([os.environ[name] for name in names])
"""
    rows = said(tool("run", "-n", 3, *python(source), env={**os.environ, "RANK": "7"}).stdout)
    port = rows[0][-1]
    assert rows == [[str(r), str(r), "3", "3", "127.0.0.1", port] for r in range(3)]


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"OMP_NUM_THREADS": "5"}, "5")])
def test_threads_are_shared_out_unless_set(tool, given, expected):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"} | given
    core = min(os.sched_getaffinity(0))
    result = tool(
        *("run", "-n", 2, "printenv", "OMP_NUM_THREADS"),
        env=environment,
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    )
    assert result.stdout.split() == [expected] * 2


@pytest.mark.parametrize("ours", [["-n", "1"], ["-n1"], ["--ranks=1", "--"]])
def test_arguments_reach_the_program_untouched(tool, ours):
    arguments = ["-n", "9", "--", "--help", "", "a b", "run", "++", "[x,y]"]
    assert said(tool("run", *ours, *python("say(sys.argv[1:])"), *arguments).stdout) == [arguments]


def test_the_first_failure_is_named_and_the_others_get_to_speak(tool):
    source = """
if rank == 1: sys.exit(7)
time.sleep(0.5)
say("lost my peer")
sys.exit(1)
"""
    result = tool("run", "-n", 2, *python(source), status=7)
    assert result.stderr == "shardkit: run: rank 1 exited with code 7\n"
    assert said(result.stdout) == ["lost my peer"]


def test_stopped_and_stubborn_ranks_are_ended_after_a_failure(tool):
    source = """
def leave(*_): say("terminated"); os._exit(0)
signal.signal(signal.SIGTERM, leave if rank == 1 else signal.SIG_IGN)
say([rank, os.getpid()])
if rank == 1: os.kill(os.getpid(), signal.SIGSTOP)
time.sleep(600)
"""
    command = [tool.path, "run", "-n", "3", *python(source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as launcher:
        pids = dict(json.loads(launcher.stdout.readline()) for _ in range(3))
        wait_for_state([pids[1]], {"T"})
        os.kill(pids[2], signal.SIGKILL)
        out, err = launcher.communicate(timeout=60)
    assert launcher.returncode == 128 + signal.SIGKILL
    assert said(out) == ["terminated"]
    assert err.decode().splitlines() == [
        "shardkit: run: rank 2 was killed by signal 9 (Killed)",
        "shardkit: run: stopping ranks 0, 1",
        "shardkit: run: killing rank 0",
    ]
    assert [state_of(pid) for pid in pids.values()] == ["gone"] * 3


COUNT_SIGNALS = """
seen = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: seen.append(number))
say(os.getpid())
while not seen: time.sleep(0.01)
time.sleep(0.2)
say(seen)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_launchers_group_reaches_each_rank_once(tool, number):
    with job(tool, python(COUNT_SIGNALS), start_new_session=True) as (launcher, _):
        os.killpg(launcher.pid, number)
        assert said(launcher.stdout.read()) == [[number]] * 2
        assert launcher.wait() == 0


def test_ctrl_c_on_a_terminal_reaches_each_rank_once(tool):
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    with job(
        tool,
        python(COUNT_SIGNALS),
        start_new_session=True,
        # The first terminal that a session's leader opens becomes its controlling one.
        preexec_fn=lambda: os.open(name, os.O_RDWR),
    ) as (launcher, _):
        os.write(keyboard, b"\x03")
        assert said(launcher.stdout.read()) == [[signal.SIGINT]] * 2
        assert launcher.wait() == 0
    os.close(keyboard)
    os.close(terminal)


def test_after_sigterm_a_rank_may_finish_its_checkpoint(tool):
    source = """
def leave(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if rank == 0: time.sleep(2.5); say("saved")
    os._exit(143)
signal.signal(signal.SIGTERM, leave)
say(os.getpid())
time.sleep(600)
"""
    with job(tool, python(source)) as (launcher, _):
        launcher.terminate()
        assert said(launcher.stdout.read()) == ["saved"]
        assert launcher.wait() == 143


def test_ctrl_z_suspends_the_whole_job(tool):
    with job(tool, ["sh", "-c", "echo $$; exec sleep 600"]) as (launcher, ranks):
        launcher.send_signal(signal.SIGTSTP)
        wait_for_state([launcher.pid, *ranks], {"T"})
        launcher.send_signal(signal.SIGCONT)
        wait_for_state([launcher.pid, *ranks], {"S"})


@pytest.mark.parametrize("script", ["echo $$; exec sleep 600", "sleep 600 & echo $!; wait"])
def test_nothing_outlives_a_killed_launcher(tool, script):
    with job(tool, ["sh", "-c", script]) as (launcher, processes):
        launcher.kill()
        wait_for_state(processes, {"gone", "Z"})


def test_a_missing_program_is_one_error(tool, tmp_path):
    result = tool("run", "-n", 4, tmp_path / "absent", status=127)
    assert result.stderr == (
        f'shardkit: run: cannot run "{tmp_path}/absent": No such file or directory\n'
    )


def test_a_script_without_its_interpreter_gets_a_hint(tool, tmp_path):
    (tmp_path / "train.py").write_text("")
    assert "Python interpreter" in tool("run", "-n", 2, tmp_path / "train.py", status=126).stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["-n", "0", "true"], "--ranks"), (["true"], "--ranks"), (["-n", "2"], "PROGRAM")],
)
def test_wrong_usage_is_refused(tool, arguments, named):
    assert named in tool("run", *arguments, status=2).stderr


def test_a_failed_job_is_started_again_so_many_times(tool, tmp_path):
    script = 'touch "$SHARDKIT_RESTART_COUNT.$RANK"; test "$SHARDKIT_RESTART_COUNT$RANK" -gt 15'
    options = ("run", "-n", "2", "--max-restarts")
    assert "restart 1 of 1" in tool(*options, 1, "sh", "-c", script, cwd=tmp_path, status=1).stderr
    assert "restart 3" not in tool(*options, 5, "sh", "-c", script, cwd=tmp_path).stderr
    assert len(list(tmp_path.iterdir())) == 3 * 2


def test_a_job_that_is_asked_to_end_is_not_started_again(tool):
    script = "kill -TERM $PPID; exec sleep 60"
    result = tool("run", "-n", "1", "--max-restarts=3", "sh", "-c", script, status=143)
    assert "restart" not in result.stderr
