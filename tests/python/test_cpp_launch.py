"""The C++ front under each launcher's variables, and with ranks that go missing."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from ranks import TRANSPORTS

PROGRAM = Path(__file__).parents[2] / "build/release/tests/engine/engine_tests"


def torchrun_variables(rank, size):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}


@contextmanager
def launched(test, variables_by_rank, **shared):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_PORT": port, "SHARDKIT_TRANSPORT": "shm", "SHARDKIT_TIMEOUT": 30} | shared
    processes = [
        subprocess.Popen(
            [PROGRAM, f"--gtest_filter={test}", "--gtest_also_run_disabled_tests"],
            env=os.environ | {name: str(value) for name, value in (shared | own).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for own in variables_by_rank
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.communicate()


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_COMM_WORLD_RANK": None, "OMPI_COMM_WORLD_SIZE": 2, "OMPI_COMM_WORLD_LOCAL_SIZE": 2},
        {"PMI_RANK": None, "PMI_SIZE": 2, "MPI_LOCALNRANKS": 2},
        {"SLURM_PROCID": None, "SLURM_STEP_NUM_TASKS": 2, "SLURM_STEP_NODELIST": "127.0.0.[1-2],x"},
    ],
)
def test_launchers(variables):
    by_rank = [{k: rank if v is None else v for k, v in variables.items()} for rank in range(2)]
    with launched("Mistakes.ModelsThatDiffer", by_rank) as processes:
        output = processes[0].communicate(timeout=60)[0]
        assert "[  PASSED  ] 1 test" in output, output  # It is skipped on one rank.
        assert processes[1].wait(60) == 0


@pytest.mark.parametrize(
    ("sizes", "timeout", "message"),
    [((2, 3), 30, "every rank must ask for the same"), ((3, 3), 3, "rank 2 of 3 did not arrive")],
)
def test_a_wrong_world_size(sizes, timeout, message):
    by_rank = [torchrun_variables(rank, size) for rank, size in enumerate(sizes)]
    with launched("Meshes.*", by_rank, SHARDKIT_TIMEOUT=timeout) as processes:
        for process in processes:
            assert message in process.communicate(timeout=60)[0]
            assert process.returncode == 2


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(("victim", "how"), [(1, signal.SIGKILL), (0, signal.SIGSTOP)])
def test_the_others_name_a_lost_rank(transport, victim, how):
    by_rank = [torchrun_variables(rank, 3) for rank in range(3)]
    settings = {"SHARDKIT_TRANSPORT": transport, "SHARDKIT_TIMEOUT": 4, "SIGNAL": int(how)}
    with launched("Launched.DISABLED_LosingARank", by_rank, VICTIM=victim, **settings) as processes:
        for process in processes[:victim] + processes[victim + 1 :]:
            output = process.communicate(timeout=60)[0]
            assert process.returncode == 0, output


def test_a_failed_background_save_that_nobody_waits_for_fails_the_process():
    test = "Launched.DISABLED_AFailedSaveThatNobodyWaitsFor"
    with launched(test, [torchrun_variables(0, 1)]) as (process,):
        output = process.communicate(timeout=60)[0]
    assert "[  PASSED  ] 1 test" in output
    assert 'the background save to "/dev/null/below" failed' in output
    assert process.returncode == 1
