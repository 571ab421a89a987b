"""Writing a sharded Hugging Face model as a folder that `from_pretrained` opens."""

import itertools
import json
import os
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._mesh import full_tensor
from shardkit.checkpoint import _transformers
from shardkit.checkpoint._dcp import is_url
from shardkit.checkpoint._ranks import fail_together, lock_of, mesh_for
from shardkit.checkpoint.state_dict import get_model_state_dict

_OPERATION = "save_pretrained"
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PART = re.compile(r"model-\d+-of-\d+(-\d+)?\.safetensors")
#: More would only make more and smaller files.
_MAX_WRITERS = 16

Tensors = dict[str, torch.Tensor]


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    max_file_bytes: int = 5_000_000_000,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Writes a `transformers` model's weights and configuration. Every rank must call it.

    The ranks share the files, and each holds one at a time. Weights that are in the folder stay
    whole until the new ones are.

    Args:
        dtype: For floating-point tensors.
        max_file_bytes: Exceeded only by a module that is larger.
    """
    mesh = mesh_for(process_group, no_dist)
    root = Path(folder)
    with lock_of(mesh):
        with fail_together(mesh, _OPERATION):
            if is_url(os.fspath(folder)):
                raise _C.Error("from_pretrained opens no URL; save to a folder, and copy that")
            if dtype is not None and not dtype.is_floating_point:
                raise _C.Error(f"dtype is {dtype}; expected a floating-point one")
            _transformers.check_is_pretrained(model)
            tensors = _tensors_to_save(model)
            blanks = {name: _cast(_blank_like(tensor), dtype) for name, tensor in tensors.items()}
            files = _deal_into_files(blanks, min(mesh.size, _MAX_WRITERS), max_file_bytes)
            keys = _published_keys(model, blanks, files)
            with tempfile.TemporaryDirectory() as trial:  # The library may refuse it.
                _transformers.save_configuration(model, trial, torch.float32)
            root.mkdir(parents=True, exist_ok=True)
            names = _free_names(root, len(files))
        # Ranks that were given other models or folders name other operations.
        digest = zlib.crc32(repr((files, names)).encode())
        _C.agree(mesh, f"{_OPERATION} of the tensors and files {digest:08x}", None)

        try:
            for first in range(0, len(files), mesh.size):
                own = first + mesh.rank
                gathered = _gather(tensors, files[first : first + mesh.size], mesh.rank, dtype)
                with fail_together(mesh, _OPERATION):
                    if own < len(files):
                        published = (
                            _transformers.as_published(model, gathered) if keys else gathered
                        )
                        _write(published, root / names[own])
                        del published
                del gathered
        except BaseException:
            for name in names[mesh.rank :: mesh.size]:
                (root / name).unlink(missing_ok=True)
            raise
        with fail_together(mesh, _OPERATION):
            if mesh.rank == 0:
                _commit(model, root, dict(zip(names, keys or files, strict=True)), blanks)


def _tensors_to_save(model: nn.Module) -> Tensors:
    state = {k: v for k, v in get_model_state_dict(model).items() if isinstance(v, torch.Tensor)}
    for name, tensor in state.items():
        if tensor.is_meta:
            raise _C.Error(f'"{name}" is on the meta device and has no values to save')

    def is_tied(name: str, source: str) -> bool:
        if name not in state or source not in state:
            return False
        first, second = (private.local_of(state[key]).untyped_storage() for key in (name, source))
        return first is second

    left_out = _transformers.names_not_to_save(model, is_tied)
    return {name: tensor for name, tensor in state.items() if name not in left_out}


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor


def _deal_into_files(tensors: Tensors, writers: int, max_bytes: int) -> list[list[str]]:
    """The weights of sibling modules stay together, since a conversion may join them."""
    share = sum(tensor.nbytes for tensor in tensors.values()) / writers
    files: list[list[str]] = [[]]
    size = 0
    for _, group in itertools.groupby(tensors, lambda name: name.rsplit(".", 2)[0]):
        names = list(group)
        more = sum(tensors[name].nbytes for name in names)
        if files[-1] and (size + more > max_bytes or size >= share):
            files.append([])
            size = 0
        files[-1] += names
        size += more
    return files


def _published_keys(model: nn.Module, blanks: Tensors, files: list[list[str]]) -> list[list[str]]:
    """Each file's. Empty if the files cannot be converted one by one; the model's own names, which
    `from_pretrained` takes too, are then saved."""
    whole = _transformers.as_published(model, blanks)
    parts = [_transformers.as_published(model, {n: blanks[n] for n in file}) for file in files]
    found = sorted((key, tensor.shape) for part in parts for key, tensor in part.items())
    agrees = found == sorted((key, tensor.shape) for key, tensor in whole.items())
    return [list(part) for part in parts] if agrees else []


def _free_names(root: Path, count: int) -> list[str]:
    """They do not replace files that the folder's present index names."""
    taken = set(os.listdir(root))
    for ending in itertools.chain([""], (f"-{n}" for n in itertools.count(1))):
        names = [f"model-{n:05}-of-{count:05}{ending}.safetensors" for n in range(1, count + 1)]
        if taken.isdisjoint(names):
            break
    return names


def _gather(
    tensors: Tensors, files: list[list[str]], rank: int, dtype: torch.dtype | None
) -> Tensors:
    """Each rank keeps the file at its own position."""
    kept = {}
    with torch.no_grad():
        for owner, names in enumerate(files):
            for name in names:
                tensor = tensors[name]
                full = full_tensor(tensor) if isinstance(tensor, DTensor) else tensor
                if owner == rank:
                    kept[name] = _cast(full, dtype).to("cpu", copy=full is tensor)
    return kept


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(tensors: Tensors, path: Path) -> None:
    from safetensors.torch import save_file

    save_file({key: t.contiguous() for key, t in tensors.items()}, path, {"format": "pt"})
    _sync(path)


def _commit(model: Any, root: Path, files: dict[str, list[str]], blanks: Tensors) -> None:
    """A lone file stands before an index, so whichever of the two is not new goes last."""
    for name in files:
        if not (root / name).exists():
            raise _C.Error(f'cannot see "{root / name}"; all ranks must share the folder')
    floats = (tensor.dtype for tensor in blanks.values() if tensor.is_floating_point())
    with tempfile.TemporaryDirectory(prefix=".shardkit-", dir=root) as staging:
        _transformers.save_configuration(model, staging, next(floats, torch.float32))
        staged = {path: path.name for path in Path(staging).iterdir()}
        if len(files) == 1:
            staged[root / next(iter(files))] = _WHOLE
        else:
            index = {
                "metadata": {"total_size": sum(tensor.nbytes for tensor in blanks.values())},
                "weight_map": {key: name for name, keys in files.items() for key in keys},
            }
            Path(staging, _INDEX).write_text(json.dumps(index, indent=2) + "\n")
            staged[Path(staging, _INDEX)] = _INDEX
        for path, name in staged.items():
            _sync(path)
            _sync(root)
            path.replace(root / name)
    _sync(root)
    (root / (_INDEX if len(files) == 1 else _WHOLE)).unlink(missing_ok=True)
    _sync(root)
    for name in os.listdir(root):
        if _PART.fullmatch(name) and name not in files:
            (root / name).unlink()
