"""Lets PyTorch's `dcp.load` open what shardkit can, and describes that as DCP does."""

import io
import operator
import os
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import filesystem, storage
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageReader
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.futures import Future

from shardkit import _C
from shardkit.checkpoint._dcp import PathLike, has_file, is_fsspec_url, is_url, path_of
from shardkit.checkpoint._objects import Restoration
from shardkit.checkpoint._ranks import lock_of, mesh_for
from shardkit.checkpoint._values import COUNTER


@dataclass
class _Stored:
    position: int
    dtype: torch.dtype
    shape: list[int]


def _is_entry(node: Any) -> bool:
    """Whether DCP keeps a value under one key, and does not flatten it further."""
    if isinstance(node, list):
        return all(_is_entry(item) and not isinstance(item, _Stored) for item in node)
    return not isinstance(node, (dict, _C.ByRank)) and getattr(node, "tag", None) != COUNTER


def _rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class StorageReader(storage.StorageReader):
    """`dcp.load(state, storage_reader=StorageReader(path))` reads any format that shardkit does,
    and verifies its checksums.

    A `PerRank` value or a buffer appears as this rank's, if as many ranks load it as saved it.
    Pickled objects are refused, unless `allow_pickle`.
    """

    def __init__(self, path: PathLike = "", allow_pickle: bool = False) -> None:
        self.path = path
        self._allow_pickle = allow_pickle
        self._entries: dict[str, tuple[tuple[Any, ...], Any]] = {}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self.path = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return os.path.exists(checkpoint_id)

    def _list(self, node: Any, keys: tuple[Any, ...]) -> None:
        if _is_entry(node):
            self._entries[".".join(map(str, keys))] = (keys, node)
        elif isinstance(node, list):
            for position, item in enumerate(node):
                self._list(item, (*keys, position))
        elif isinstance(node, dict):
            for key, item in node.items():
                self._list(item, (*keys, str(key)))
        elif isinstance(node, _C.Tagged):
            self._list(node.inner, keys)
        else:
            rank, size = _rank_and_size()
            if self._source.world_size() == size and rank in node.values:
                self._list(node.values[rank], keys)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp_metadata.Metadata:
        with lock_of(mesh := mesh_for(None, no_dist=True)):
            self._source = _C.open_source(os.fsencode(self.path), mesh)
        self._source.show_buffers_of(*_rank_and_size())
        self._entries = {}
        stored = [_Stored(i, *info) for i, info in enumerate(self._source.tensors())]
        self._list(self._source.tree(stored), ())
        described: dict[str, Any] = {}
        for key, (_, node) in self._entries.items():
            if not isinstance(node, _Stored):
                described[key] = dcp_metadata.BytesStorageMetadata()
                continue
            size = torch.Size(node.shape)
            chunks = [
                dcp_metadata.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                for offsets, sizes in self._boxes_of(node)
            ]
            properties = dcp_metadata.TensorProperties(dtype=node.dtype)
            described[key] = dcp_metadata.TensorStorageMetadata(properties, size, chunks)
        paths = {key: keys for key, (keys, _) in self._entries.items()}
        return dcp_metadata.Metadata(described, planner_data=paths)

    def _boxes_of(self, tensor: _Stored) -> list[tuple[list[int], list[int]]]:
        boxes = self._source.stored_boxes(tensor.position)
        # This rank's copy of a buffer may have another shape than the one that those cover.
        ends = (
            [max(o[d] + s[d] for o, s in boxes) for d in range(len(boxes[0][0]))] if boxes else None
        )
        return boxes if ends == tensor.shape else [([0] * len(tensor.shape), tensor.shape)]

    def set_up_storage_reader(
        self, metadata: dcp_metadata.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """`read_metadata` has opened the checkpoint."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def _read_full(self, tensor: _Stored) -> torch.Tensor:
        return self._source.read(tensor.position, [0] * len(tensor.shape), tensor.shape)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if type(planner) is not DefaultLoadPlanner:  # It may have made its tensors to fit ours.
            self._source.require_sure_shapes()
        for item in plan.items:
            keys, node = self._entries[item.storage_index.fqn]
            if item.type == LoadItemType.BYTE_IO:
                buffer = io.BytesIO()
                torch.save(
                    Restoration({}, self._allow_pickle, self._read_full).build(node, None, keys),
                    buffer,
                )
                buffer.seek(0)
                planner.load_bytes(item, buffer)
            else:
                target = planner.resolve_tensor(item).detach()
                origin = item.storage_index.offset or [0] * len(item.lengths)
                box = list(map(operator.add, origin, item.storage_offsets)), list(item.lengths)
                target.copy_(self._source.read(node.position, *box))
                planner.commit_tensor(item, target)
        done: Future[None] = Future()
        done.set_result(None)
        return done


def _is_ours(path: PathLike | bytes) -> bool:
    return has_file(os.fsencode(path), "manifest.json")


class FileSystemReader(filesystem.FileSystemReader):
    """PyTorch's, which also opens a folder that only shardkit can read."""

    _ours: StorageReader | None = None

    def _reader(self) -> storage.StorageReader:
        return self._ours or cast("storage.StorageReader", super())

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp_metadata.Metadata:
        only_ours = _is_ours(self.path) and not has_file(os.fsencode(self.path), ".metadata")
        self._ours = StorageReader(self.path) if only_ours else None
        return self._reader().read_metadata(*args, **kwargs)

    def set_up_storage_reader(
        self, metadata: dcp_metadata.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self._reader().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        return self._reader().read_data(plan, planner)


_OF_FOLDERS = (type(None), filesystem.FileSystemReader, FileSystemReader)


def engine_reads(reader: Any) -> bool:
    return type(reader) in (*_OF_FOLDERS, HuggingFaceStorageReader, StorageReader)


def for_torch_driver(path: PathLike | None, reader: Any, allow_pickle: bool) -> Any:
    """The reader to give it: ours for our checkpoints, since PyTorch's verifies nothing."""
    if reader is None and is_url(path) and not is_fsspec_url(path):
        return StorageReader(str(path), allow_pickle)
    if type(reader) in _OF_FOLDERS and _is_ours(folder := path_of(path, reader)):
        return StorageReader(os.fsdecode(folder), allow_pickle)
    return reader


class SavedMetadata(dcp_metadata.Metadata):
    """What a save returns. Few programs look at it, and making it takes longer than saving."""

    @staticmethod
    def at(path: bytes) -> dcp_metadata.Metadata:
        metadata = object.__new__(SavedMetadata)
        folder = os.fsdecode(path)
        vars(metadata)["folder"] = folder if is_url(folder) else os.path.abspath(folder)
        return metadata

    def __getattribute__(self, name: str) -> Any:
        fields = object.__getattribute__(self, "__dict__")
        if "folder" in fields and name in dcp_metadata.Metadata.__dataclass_fields__:
            reader = StorageReader if is_url(fields["folder"]) else FileSystemReader
            fields.update(vars(reader(fields["folder"]).read_metadata()))
            del fields["folder"]
        return object.__getattribute__(self, name)
