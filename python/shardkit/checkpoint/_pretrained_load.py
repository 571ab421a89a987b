"""Filling a sharded Hugging Face model from published weights, as `from_pretrained` would."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardkit import _C
from shardkit import _torch_private as private
from shardkit._parts import parts_of
from shardkit.checkpoint._api import LoadResult, load
from shardkit.checkpoint._dcp import is_url
from shardkit.checkpoint._ranks import fail_together, lock_of, mesh_for
from shardkit.checkpoint._shards import copy_into, home_of
from shardkit.checkpoint._transformers import (
    Conversion,
    ConversionPlan,
    check_is_pretrained,
    plan_conversions,
)
from shardkit.checkpoint.state_dict import get_model_state_dict

_OPERATION = "load_pretrained"


def load_pretrained(
    model: nn.Module,
    name_or_folder: str | os.PathLike[str],
    *,
    strict: bool = True,
    revision: str | None = None,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> LoadResult:
    """Gives a `transformers` model its published weights. Every rank must call it.

    Build the model on the meta device and shard it first. Keys are converted, and non-persistent
    buffers are set, by the library's own rules.

    Args:
        name_or_folder: A folder, an s3:// URL, or a name on the Hub, which is downloaded.
        strict: If false, weights that are not published, such as a new head, are initialised by the
            model, and listed in the result. Otherwise they are an error.
        revision: On the Hub.
    """
    mesh = mesh_for(process_group, no_dist)
    with lock_of(mesh):
        with fail_together(mesh, _OPERATION):
            check_is_pretrained(model)
            folder = _find_folder(os.fspath(name_or_folder), revision)
        weights = _Weights(_C.open_source(os.fsencode(folder), mesh))
        with fail_together(mesh, _OPERATION):
            state = get_model_state_dict(model)
            plan = plan_conversions(model, state, weights.shapes())
            _check_fits(plan, state, weights, folder)
            names_of = _names_of_each_tensor(state)
            del state  # Its tensors are about to be replaced.
            missing = _settle_ties(plan.renamed, plan.targets(), names_of, weights, mesh)
            missing = plan.worth_reporting(missing)
            if strict and missing:
                raise _C.Error(
                    f'"{folder}" lacks {missing}; to initialise those afresh, pass strict=False'
                )
        _materialise(model, plan.targets(), names_of)
        load(
            model,
            checkpoint_id=folder,
            rename=plan.renamed.get,
            strict=False,
            process_group=process_group,
            no_dist=no_dist,
        )
        state = get_model_state_dict(model)
        with fail_together(mesh, _OPERATION), torch.no_grad():
            for conversion in plan.conversions:
                _fill_converted(conversion, state, weights)
            plan.adopt(folder)
    return LoadResult(missing, plan.unexpected)


def _find_folder(name: str, revision: str | None) -> str:
    if is_url(name) or os.path.exists(name):
        return name
    from huggingface_hub import snapshot_download

    for stem, ending in (("model", "safetensors"), ("pytorch_model", "bin")):
        whole, index = f"{stem}.{ending}", f"{stem}.{ending}.index.json"
        patterns = [whole, index, f"{stem}-*.{ending}", "generation_config.json"]
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
        if (folder / whole).exists() or (folder / index).exists():
            return str(folder)
    raise _C.Error(f'"{name}" has neither model.safetensors nor pytorch_model.bin')


class _Weights:
    """A checkpoint's tensors by key."""

    def __init__(self, source: _C.Source) -> None:
        self._source = source
        self._tensors = source.tensors()
        tree = source.tree([(position,) for position in range(len(self._tensors))])
        self._positions = {key: leaf[0] for key, leaf in tree.items() if isinstance(leaf, tuple)}

    def shapes(self) -> dict[str, list[int]]:
        return {key: self._tensors[position][1] for key, position in self._positions.items()}

    def dtype(self, key: str) -> torch.dtype:
        dtype: torch.dtype = self._tensors[self._positions[key]][0]
        return dtype

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        sizes = list(self._tensors[self._positions[key]][1])
        offsets = [0] * len(sizes)
        if rows is not None and sizes:
            offsets[0], sizes[0] = rows.start, len(rows)
        return self._source.read(self._positions[key], offsets, sizes)

    def are_equal(self, first: str, second: str, mesh: _C.Mesh) -> bool:
        """In this rank's share of the rows."""
        shape = self.shapes()[first]
        if shape != self.shapes()[second]:
            return False
        count = shape[0] if shape else 1
        rows = range(count * mesh.rank // mesh.size, count * (mesh.rank + 1) // mesh.size)
        return torch.equal(self.read(first, rows), self.read(second, rows))


def _check_fits(
    plan: ConversionPlan, state: dict[str, Any], weights: _Weights, folder: str
) -> None:
    if not plan.targets():
        raise _C.Error(
            f'"{folder}" has none of the model\'s weights at its top level; for a training '
            "checkpoint, use load"
        )
    sources = plan.renamed | {
        key: each.target for each in plan.conversions for keys in each.keys.values() for key in keys
    }
    for key, name in sources.items():
        stored = weights.dtype(key)
        is_quantised = stored.itemsize == 1 and stored != torch.bool
        if is_quantised and stored != state[name].dtype and state[name].is_floating_point():
            raise _C.Error(f'"{key}" is quantised, as {stored}; load the unquantised model')


def _names_of_each_tensor(state: dict[str, Any]) -> list[list[str]]:
    names = defaultdict(list)
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            local = private.local_of(tensor)
            names[local.untyped_storage(), local.storage_offset()].append(name)
    return list(names.values())


def _settle_ties(
    renamed: dict[str, str],
    targets: set[str],
    names_of: list[list[str]],
    weights: _Weights,
    mesh: _C.Mesh,
) -> list[str]:
    """Leaves one key in `renamed` for each tied weight, and returns the names that get nothing."""
    key_of = {name: key for key, name in renamed.items()}
    missing = []
    for names in names_of:
        keys = [key_of[name] for name in names if name in key_of]
        for other in keys[1:]:
            if not weights.are_equal(keys[0], other, mesh):
                raise _C.Error(
                    f'"{keys[0]}" and "{other}" differ in the checkpoint, but the model ties them; '
                    "build it with tie_word_embeddings=False"
                )
            del renamed[other]
        if targets.isdisjoint(names):
            missing += names
    return missing


def _materialise(model: Any, targets: set[str], names_of: list[list[str]]) -> None:
    """Gives memory to what is on the meta device, and values to what no checkpoint holds."""

    def tensors() -> dict[str, torch.Tensor]:
        parameters = model.named_parameters(remove_duplicate=False)
        return dict([*parameters, *model.named_buffers(remove_duplicate=False)])

    before = tensors()
    shard = next((t for t in before.values() if isinstance(t, DTensor)), None)
    device = torch.device("cpu") if shard is None else home_of(shard, torch.device("cpu"))
    first_names: dict[int, str] = {}
    ties = {name: first_names.setdefault(id(tensor), name) for name, tensor in before.items()}
    del before, shard
    model._apply(
        lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor
    )
    after = tensors()
    for name, first in ties.items():
        if after[name] is not after[first]:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, after[first])

    # The library passes over what is marked. Custom code may not, so the load comes afterwards.
    loaded = {name for names in names_of if not targets.isdisjoint(names) for name in names}
    for name, tensor in tensors().items():
        vars(tensor)["_is_hf_initialized"] = name in loaded
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()


def _fill_converted(conversion: Conversion, state: dict[str, Any], weights: _Weights) -> None:
    target = state[conversion.target]
    parts = parts_of(target) if isinstance(target, DTensor) else []
    local = private.local_of(target)
    if conversion.stacks_rows() and len(parts) <= 1 and local.shape[1:] == target.shape[1:]:
        first = parts[0][0][0] if parts else 0
        if local.numel() > 0:
            own = slice(first, first + len(local))
            local.copy_(conversion.run(weights.read, own)[conversion.target])
        return
    for name, full in conversion.run(weights.read).items():
        copy_into(state[name], full)
