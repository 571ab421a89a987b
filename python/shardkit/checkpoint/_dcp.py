"""Standing in for torch.distributed.checkpoint: its arguments, its errors, and what its loader
leaves out."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter, SerializationFormat
from torch.distributed.checkpoint.staging import BlockingAsyncStager, DefaultStager

from shardkit import _C
from shardkit import _torch_private as private

PathLike = str | os.PathLike[str]


def path_of(path: PathLike | None, storage: Any) -> bytes:
    path = path if path is not None else getattr(storage, "path", None)
    if path is None:
        raise _C.Error("there is no path; pass checkpoint_id")
    return os.fsencode(path)


def is_url(path: object) -> bool:
    return isinstance(path, str) and "://" in path


def is_fsspec_url(path: object) -> bool:
    return is_url(path) and not str(path).startswith("s3://")


def has_file(folder: bytes, name: str) -> bool:
    return os.path.isfile(os.path.join(folder, os.fsencode(name)))


def path_to_save(path: PathLike | None, writer: Any) -> bytes:
    folder = path_of(path, writer)
    if not getattr(writer, "overwrite", True) and is_url(path):
        raise _C.Error("a writer with overwrite=False needs a path, not a URL")
    if not getattr(writer, "overwrite", True) and (
        has_file(folder, ".metadata") or has_file(folder, "manifest.json")
    ):
        raise _C.Error(
            f'"{os.fsdecode(folder)}" has a checkpoint, and the writer has overwrite=False'
        )
    return folder


# Any other planner, storage or stager is a program for PyTorch's own driver, which gets the call.


def engine_saves(
    path: object, writer: Any, planner: Any, use_collectives: bool, stager: Any = None
) -> bool:
    is_plain_writer = (
        type(writer) is FileSystemWriter
        and writer.serialization_format is SerializationFormat.TORCH_SAVE
        and not private.extensions_of(writer)
    )
    return (
        use_collectives
        and not is_fsspec_url(path)
        and (writer is None or is_plain_writer)
        and (planner is None or type(planner) is DefaultSavePlanner)
        and (stager is None or type(stager) in (DefaultStager, BlockingAsyncStager))
    )


def engine_plans_load(planner: Any) -> bool:
    return planner is None or type(planner) is DefaultLoadPlanner


class CheckpointError(_C.Error, CheckpointException):
    """It reads as any other `shardkit.Error`."""

    def __init__(self, message: str) -> None:
        _C.Error.__init__(self, message)

    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def failures(self) -> dict[int, tuple[BaseException, traceback.StackSummary]]:
        """Under this rank. The message names the rank that failed."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return {rank: (self, traceback.extract_tb(self.__traceback__))}


class CheckpointPeerError(CheckpointError, _C.PeerError):
    pass


@contextlib.contextmanager
def errors_as_dcps() -> Iterator[None]:
    """Programs that were written for DCP catch a `CheckpointException`."""
    try:
        yield
    except _C.Error as error:
        kind = CheckpointPeerError if isinstance(error, _C.PeerError) else CheckpointError
        raise kind(str(error)).with_traceback(error.__traceback__) from error.__cause__


class WatchedOption(NamedTuple):
    """An entry of an optimizer's state dict that shows whether `dcp.load` has filled it.

    That loader adds no entries, so a fresh optimizer would silently resume without its moments. In
    a copy of the mapping, its only trace is that it puts new objects under the old key objects.
    Our loader replaces the keys too.
    """

    key: str
    value: float

    @staticmethod
    def add_to(state: dict[str, Any]) -> "WatchedOption | None":
        options = state["param_groups"][0] if state.get("param_groups") else state
        # The last float, since the first is the learning rate, which callers do edit.
        for key, value in reversed(options.items()):
            if type(value) is float and not key.endswith("initial_lr"):
                own_key = "".join(key)  # A group's keys are shared with every other optimizer's.
                entries = [(own_key if k == key else k, v) for k, v in options.items()]
                options.clear()
                options.update(entries)
                return WatchedOption(own_key, value)
        return None

    def was_replaced(self, state: Mapping[str, Any]) -> bool:
        mappings = state.get("param_groups", [state])
        return any(k is self.key and v is not self.value for m in mappings for k, v in m.items())
