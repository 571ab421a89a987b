"""Standing in for torch.distributed.checkpoint: its arguments, and what its loader leaves out."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader

from shardkit import _C

PathLike = str | os.PathLike[str]


def _path_of(
    path: PathLike | None, storage: Any, known: tuple[type, ...], **refused: object
) -> bytes:
    for name, given in refused.items():
        if given:
            raise _C.Error(f"this {name} is not supported: shardkit plans and stages by itself")
    if storage is not None and type(storage) not in known:
        raise _C.Error(f"a {type(storage).__name__} is not supported; pass checkpoint_id")
    path = path if path is not None else getattr(storage, "path", None)
    if path is None:
        raise _C.Error("there is no path; pass checkpoint_id")
    if not getattr(storage, "overwrite", True) and os.path.isdir(path) and os.listdir(path):
        raise _C.Error(f'"{path}" is not empty, and the writer has overwrite=False')
    return os.fsencode(path)


def path_to_save(path: PathLike | None, writer: Any, planner: Any, **refused: object) -> bytes:
    """It raises if an argument cannot be honoured, or any of `refused` is true."""
    is_custom = planner is not None and type(planner) is not DefaultSavePlanner
    return _path_of(path, writer, (FileSystemWriter,), planner=is_custom, **refused)


def path_to_load(path: PathLike | None, reader: Any, planner: Any, own_reader: type) -> bytes:
    is_custom = planner is not None and (
        type(planner) is not DefaultLoadPlanner or planner.allow_partial_load
    )
    known = (FileSystemReader, HuggingFaceStorageReader, own_reader)
    return _path_of(path, reader, known, planner=is_custom)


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
