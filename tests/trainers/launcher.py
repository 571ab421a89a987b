"""Runs a trainer's job on new rank processes, with stock PyTorch or under the drop-in."""

import functools
import importlib
import multiprocessing
import os
import socket
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

import pytest

ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}
SECONDS = 600


def _rank(job, environment, dropin, folder, arguments, pipe):
    os.environ.update(environment)
    log = os.open(folder / f"rank{environment['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    try:
        if dropin:
            importlib.import_module("shardkit.dropin").install()
        pipe.send((True, job(**arguments)))
    except BaseException:
        pipe.send((False, f"rank {environment['RANK']}: {traceback.format_exc()}"))
    sys.stdout.flush()
    time.sleep(SECONDS)  # The other ranks may still need this one's store.


def _fork_ranks(name, ranks, dropin, folder, arguments):
    """In a process that has imported the trainer and done nothing else, since that takes long."""
    os.environ.update(ENVIRONMENT, HF_HOME=str(folder.parent / "hf"))
    module, function = name.split(".")
    job = getattr(importlib.import_module(module), function)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    pipes, processes = [], []
    for rank in range(ranks):
        place = {"RANK": rank, "WORLD_SIZE": ranks}
        place |= {f"LOCAL_{key}": value for key, value in place.items()}
        place |= {"MASTER_PORT": port, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
        ours, theirs = context.Pipe()
        environment = {key: str(value) for key, value in place.items()}
        args = (job, environment, dropin, folder, arguments, theirs)
        processes.append(context.Process(target=_rank, args=args))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    results = {}
    try:
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting, SECONDS)
            passed, result = ready[0].recv() if ready else (False, "no answer")
            if not passed:
                return False, result
            results[ready[0]] = result
        return True, [results[pipe] for pipe in pipes]
    except EOFError:
        return False, f"a rank died; see its log in {folder}"
    finally:
        for process in processes:
            process.kill()
            process.join()


@functools.lru_cache(maxsize=1)
def _parent_for(module):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def launch(job, folder, *, ranks=2, dropin=False, **arguments):
    """Calls "module.function" on each rank, in the folder, and returns the results by rank."""
    Path(folder).mkdir(exist_ok=True)
    parent = _parent_for(job.split(".")[0])
    passed, results = parent.submit(_fork_ranks, job, ranks, dropin, folder, arguments).result()
    if not passed:
        pytest.fail(results, pytrace=False)
    return results
