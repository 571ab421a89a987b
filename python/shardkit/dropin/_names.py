"""Which of PyTorch's objects are replaced, and by what."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed.checkpoint as torch_checkpoint
import torch.distributed.checkpoint.state_dict as torch_state_dict
import torch.distributed.fsdp as torch_fsdp
from torch.distributed._composable import replicate_with_fsdp
from torch.distributed.checkpoint.filesystem import FileSystemReader

from shardkit import _C, checkpoint, fsdp
from shardkit.checkpoint import _dcp, _torch_driver
from shardkit.checkpoint._ranks import lock_of, mesh_for
from shardkit.fsdp._fully_shard import replicate

_SHARDING = (
    "fully_shard",
    "register_fsdp_forward_method",
    "share_comm_ctx",
    "FullyShardedDataParallel",
)
_STATE_DICTS = tuple(
    f"{verb}_{what}state_dict" for verb in ("get", "set") for what in ("", "model_", "optimizer_")
)
# As DCP does, they take any object.
_SAVING = {"format": "dcp", "allow_pickle": True}
_LOADING: dict[str, Any] = {"allow_pickle": True}


def _needs_unpickling(folder: bytes) -> bool:
    """Whether PyTorch saved it, with objects or extensions that only PyTorch reads."""
    if _dcp.has_file(folder, "manifest.json") or not _dcp.has_file(folder, ".metadata"):
        return False
    try:
        with lock_of(mesh := mesh_for(None, no_dist=True)):
            return _C.open_source(folder, mesh).has_unreadable()
    except _C.Error:
        places = FileSystemReader(os.fsdecode(folder)).read_metadata().storage_data.values()
        return any(place.transform_descriptors for place in places)


def _saver(ours: Callable[..., Any], background: bool) -> Callable[..., Any]:
    @functools.wraps(ours)
    def save(state_dict: Any, *storage: Any, **arguments: Any) -> Any:
        if _dcp.is_url(arguments.get("checkpoint_id")) and not storage:
            return _torch_driver.save(state_dict, None, background, **arguments)
        return ours(state_dict, *storage, **(_SAVING | arguments))

    return save


@functools.wraps(checkpoint.load)
def _load(state_dict: Any, storage_reader: Any = None, **arguments: Any) -> Any:
    path = arguments.get("checkpoint_id") or getattr(storage_reader, "path", "")
    if _dcp.is_url(path) or (
        isinstance(path, (str, os.PathLike)) and _needs_unpickling(os.fsencode(path))
    ):
        _torch_driver.load(state_dict, storage_reader=storage_reader, **arguments)
        return None
    return checkpoint.load(state_dict, storage_reader, **(_LOADING | arguments))


def _with_options(name: str, options: dict[str, Any]) -> tuple[object, object]:
    ours = getattr(checkpoint, name)
    return getattr(torch_checkpoint, name), functools.wraps(ours)(
        functools.partial(ours, **options)
    )


def replacements() -> list[tuple[object, object]]:
    """`FSDPModule` stays PyTorch's, since ours derives from it."""
    return [
        *((getattr(torch_fsdp, name), getattr(fsdp, name)) for name in _SHARDING),
        (replicate_with_fsdp.replicate, replicate),
        *((getattr(torch_state_dict, n), getattr(checkpoint.state_dict, n)) for n in _STATE_DICTS),
        (torch_checkpoint.state_dict_saver.save, _saver(checkpoint.save, background=False)),
        (
            torch_checkpoint.state_dict_saver.async_save,
            _saver(checkpoint.async_save, background=True),
        ),
        (torch_checkpoint.state_dict_loader.load, _load),
        _with_options("save_state_dict", _SAVING),
        _with_options("load_state_dict", _LOADING),
        _with_options("load_sharded_optimizer_state_dict", _LOADING),
    ]
