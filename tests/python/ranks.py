"""Runs functions on real rank processes, which are kept between tests."""

import contextlib
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

#: In place of a transport: with the checking device as the default one. See tests/device.
DEVICE = "device"
TRANSPORTS = ("shm", "c10d")

# Importing torch takes seconds, and forking a process that has done so does not.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "shardkit.fsdp"]
    + [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "t5")]
)


def device_type():
    """Of the rank that calls it."""
    return getattr(torch.accelerator.current_accelerator(check_available=True), "type", "cpu")


def _use_checking_device():
    sys.path.append(str(Path(__file__).parents[1] / "device"))
    checking_device = importlib.import_module("checking_device")
    checking_device.install()
    return checking_device


def _serve(rank, size, store_file, pipe, timeout, on_device):
    device = _use_checking_device() if on_device else None
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    gc.freeze()  # Or walks of the heap, over all that is imported, take half of a short test.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    store = dist.FileStore(store_file, size)
    dist.init_process_group(
        device.BACKEND if device else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=timeout),
    )
    while True:
        try:
            module, name, args, kwargs, transport = pipe.recv()
        except EOFError:
            os._exit(0)
        os.environ["SHARDKIT_TRANSPORT"] = transport
        try:
            function = inspect.unwrap(getattr(importlib.import_module(module), name))
            with torch.device(device.NAME) if device else contextlib.nullcontext():
                result = function(*args, **kwargs)
            assert not (reports := device and device.native.take_reports()), reports
            pipe.send((True, result))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    """Processes with a default Gloo process group, whose collectives wait `timeout` seconds."""

    def __init__(self, size, timeout=60, on_device=False):
        self._timeout = timeout
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            store_file = os.path.join(self._folder.name, "store")
            args = (rank, size, store_file, theirs, timeout, on_device)
            process = _context.Process(target=_serve, args=args)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self.processes.append(process)

    def run(self, function, *args, transport="auto", lost=(), **kwargs):
        """Calls a module-level function on every rank and returns the results, by rank.

        No result is expected from the ranks in `lost`.
        """
        self.signal(signal.SIGCONT)
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, args, kwargs, transport))
        expected = [pipe for rank, pipe in enumerate(self._pipes) if rank not in lost]
        results, failures = {}, []
        deadline = time.monotonic() + 4 * self._timeout
        while waiting := [pipe for pipe in expected if pipe not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                failures.append(f"no answer from ranks {[self._pipes.index(p) for p in waiting]}")
                break
            for pipe in ready:
                try:
                    passed, results[pipe] = pipe.recv()
                except EOFError:
                    passed, results[pipe] = False, "the process died"
                if not passed:
                    failures.append(f"rank {self._pipes.index(pipe)}: {results[pipe]}")
                    deadline = min(deadline, time.monotonic() + 1)
        if failures:
            self.close()
            pytest.fail("\n".join(failures[:2]), pytrace=False)
        return [results[pipe] for pipe in expected]

    def signal(self, number):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self._folder.cleanup()


_pools = {}


def pool(size, timeout=60, on_device=False):
    key = size, timeout, on_device
    if key not in _pools or not _pools[key].processes:
        _pools[key] = Ranks(*key)
    return _pools[key]


def pause_pools():
    """Each Gloo group wakes a hundred times a second. Idle pools would take half of two cores."""
    for ranks in _pools.values():
        ranks.signal(signal.SIGSTOP)


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def on_ranks(*sizes, transports=(*TRANSPORTS, DEVICE)):
    """Makes a test of a function that every rank runs, for each size and transport."""

    def decorate(function):
        @functools.wraps(function)
        def test(size, transport, **kwargs):
            on_device = transport == DEVICE
            ranks = pool(size, on_device=on_device)
            ranks.run(function, transport="c10d" if on_device else transport, **kwargs)

        names = ["size", "transport", *inspect.signature(function).parameters]
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        )
        test = pytest.mark.parametrize("size", sizes)(test)
        return pytest.mark.parametrize("transport", transports)(test)

    return decorate


def on_default(*sizes):
    """`on_ranks` with one transport on CPUs, for what does not depend on it."""
    return on_ranks(*sizes, transports=("auto", DEVICE))
