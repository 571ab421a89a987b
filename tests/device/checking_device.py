"""Makes the checking device torch's accelerator. device.h says what it is.

CHECKING_DEVICE_BUILD names the CMake tree that it was built in, if that is not build/release.
"""

import contextlib
import importlib
import os
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
import torch.distributed as dist

NAME = "checking"
_TREE = os.environ.get("CHECKING_DEVICE_BUILD", Path(__file__).parents[2] / "build/release")
sys.path.append(str(Path(_TREE, "tests/device")))
native = importlib.import_module("_checking_device")


class Counts(NamedTuple):
    launches: Counter
    bytes_written: Counter
    host_waits: int
    peak_bytes: int
    seconds: float


def take_counts():
    """Since the last call."""
    launches, written, *rest = native.take_counts()
    return Counts(Counter(launches), Counter(written), *rest)


def _device_module():
    module = ModuleType(f"torch.{NAME}")
    accelerator = torch.accelerator
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        Stream=lambda device=None, priority=0: torch.Stream(NAME),
        Event=lambda **_: torch.Event(NAME),
        stream=lambda stream: contextlib.nullcontext() if stream is None else _on(stream),
        current_stream=lambda device=None: accelerator.current_stream(),
        synchronize=lambda device=None: accelerator.synchronize(),
        # Its generator is the CPU's.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module


@contextlib.contextmanager
def _on(stream):
    before = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def make_backend(store, rank, size, timeout):
    gloo = dist.ProcessGroupGloo(dist.PrefixStore(NAME, store), rank, size, timeout)
    return native.make_backend(gloo)


def install():
    """Then `init_process_group(BACKEND)` has a communicator for it, as "nccl" does for CUDA."""
    native.register_device()
    torch._register_device_module(NAME, _device_module())
    torch.utils.generate_methods_for_privateuse1_backend()
    dist.Backend.register_backend(NAME, make_backend, devices=[NAME])
    mesh = importlib.import_module("shardkit._mesh")
    mesh.BACKENDS[NAME] = lambda *peers, device: make_backend(*peers[:4])


BACKEND = f"cpu:gloo,{NAME}:{NAME}"
