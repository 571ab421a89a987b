"""Turns the arguments of ``FullyShardedDataParallel`` into units."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffload,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
)
from torch.distributed.tensor import DTensor

from .. import _mesh, _torch_private
from . import _superseded
from ._auto_wrap import choose_units
from ._fully_shard import shard_modules
from ._layout import Layout
from ._param import fsdp_param_of
from ._scan import ModuleScan
from ._state import UnitOptions, state_of

_HYBRID = (ShardingStrategy.HYBRID_SHARD, ShardingStrategy._HYBRID_SHARD_ZERO2)
_STAY_GATHERED = (
    ShardingStrategy.SHARD_GRAD_OP,
    ShardingStrategy._HYBRID_SHARD_ZERO2,
    ShardingStrategy.NO_SHARD,
)


@dataclass(frozen=True)
class Arguments:
    """Those that a ``CustomPolicy`` may set for each unit."""

    process_group: Any
    sharding_strategy: ShardingStrategy
    cpu_offload: CPUOffload
    mixed_precision: MixedPrecision
    param_init_fn: Callable[[nn.Module], None] | None
    device_id: int | torch.device | None
    sync_module_states: bool
    device_mesh: DeviceMesh | None
    backward_prefetch: Any = None
    forward_prefetch: bool = False
    limit_all_gathers: bool = True
    use_orig_params: bool = True


def _hybrid_mesh(
    device_type: str, within: dist.ProcessGroup, across: dist.ProcessGroup
) -> DeviceMesh:
    row = torch.tensor(dist.get_process_group_ranks(within), device="cpu")
    column = torch.tensor(dist.get_process_group_ranks(across), device="cpu")
    grid = column[:, None] + row[None, :] - dist.get_rank()
    return DeviceMesh.from_group(
        [across, within], device_type, grid, mesh_dim_names=("replicate", "shard")
    )


def _layout(arguments: Arguments) -> Layout:
    strategy, group, mesh = (
        arguments.sharding_strategy,
        arguments.process_group,
        arguments.device_mesh,
    )
    if mesh is not None and group is not None:
        raise ValueError("FullyShardedDataParallel: pass process_group or device_mesh, not both")
    device_type = _mesh.default_device_type()
    if arguments.device_id is not None:
        device_type = torch.device(arguments.device_id).type
    if mesh is None and isinstance(group, tuple):
        mesh = _hybrid_mesh(device_type, *group)
    elif mesh is None and group is not None:
        mesh = DeviceMesh.from_group(group, device_type)
    elif mesh is None:
        per_host = (
            int(os.environ.get("LOCAL_WORLD_SIZE", "0"))
            or torch.accelerator.device_count()
            or dist.get_world_size()
        )
        mesh = _mesh.world_device_mesh(device_type, per_host if strategy in _HYBRID else None)
    if mesh.ndim > 1 and strategy not in _HYBRID:
        mesh = DeviceMesh.from_group(mesh.get_group(0), mesh.device_type)  # As FSDP1 does.
    if mesh.ndim != (2 if strategy in _HYBRID else 1):
        raise ValueError(
            f"FullyShardedDataParallel: {strategy.name} cannot use a {mesh.ndim}-D mesh"
        )
    if strategy is ShardingStrategy.NO_SHARD:
        return Layout(mesh, replicates=True, shards=False)
    return Layout.of(mesh, None)


def _precision(module: nn.Module, mixed: MixedPrecision, is_root: bool) -> MixedPrecisionPolicy:
    if mixed.keep_low_precision_grads:
        raise NotImplementedError(
            "shardkit keeps gradients in the parameters' dtype; remove keep_low_precision_grads"
        )
    if (
        mixed.param_dtype
        and not is_root
        and isinstance(module, _torch_private.classes_kept_in_full_precision(mixed))
    ):
        return MixedPrecisionPolicy(torch.float32, output_dtype=mixed.param_dtype)
    cast = mixed.cast_forward_inputs or (is_root and mixed.cast_root_forward_inputs)
    reduce_dtype = mixed.reduce_dtype or mixed.param_dtype
    return MixedPrecisionPolicy(mixed.param_dtype, reduce_dtype, cast_forward_inputs=cast)


class Setup:
    def __init__(
        self, root: nn.Module, ignored_modules: set[nn.Module], ignored_params: set[nn.Parameter]
    ) -> None:
        self._root = root
        self._ignored_modules = ignored_modules
        self._ignored_params = ignored_params
        uses = Counter(p for _, p in root.named_parameters(remove_duplicate=False) if p.is_meta)
        #: What each tied meta parameter has become, so that the tie outlasts initialising.
        self._tied: dict[nn.Parameter, nn.Parameter | None] = {p: None for p in uses if uses[p] > 1}
        #: By name, for the buffers that were cast.
        self.buffer_dtypes: dict[str, torch.dtype] = {}

    def shard(self, arguments: Arguments, policy: Any) -> None:
        units: dict[nn.Module, dict[str, Any]] = {}
        if policy is not None:
            if arguments.mixed_precision.param_dtype is not None:
                kept = _torch_private.classes_kept_in_full_precision(arguments.mixed_precision)
                units = {
                    m: {}
                    for m in self._root.modules()
                    if isinstance(m, kept)
                    and m is not self._root
                    and m not in self._ignored_modules
                    and state_of(m) is None
                }
            units |= choose_units(self._root, policy, self._ignored_params, self._ignored_modules)
        paths = {module: f"{path}." if path else "" for path, module in self._root.named_modules()}
        units[self._root] = {}
        for module, own in units.items():
            self._shard_one(module, replace(arguments, **own), paths[module])
        if arguments.use_orig_params:
            _superseded.update_optimizers()

    def _shard_one(self, module: nn.Module, arguments: Arguments, path: str) -> None:
        layout = _layout(arguments)
        precision = _precision(module, arguments.mixed_precision, module is self._root)
        for prefix, member in ModuleScan([module], self._ignored_params).modules:
            if member in self._ignored_modules:
                continue
            self._materialise(member, arguments, _mesh.device_of(layout.mesh))
            if arguments.sync_module_states:
                self._broadcast(member, layout.mesh)
            if precision.output_dtype is None:
                self._cast_buffers(member, path + prefix, arguments.mixed_precision.buffer_dtype)
        reshard = False if arguments.sharding_strategy in _STAY_GATHERED else None
        options = UnitOptions(layout, reshard, precision, arguments.cpu_offload.offload_params)
        found = ModuleScan([module], self._ignored_params).found.values()
        originals = [each.param for each in found if fsdp_param_of(each.param) is None]
        shard_modules([module], options, self._ignored_params)
        for original in originals:
            fsdp_param = fsdp_param_of(original)
            assert fsdp_param is not None
            vars(fsdp_param.sharded)["_fsdp_flattened"] = True  # Lightning checks for it.
            if arguments.use_orig_params:
                _superseded.supersede(original, fsdp_param)

    def _materialise(self, module: nn.Module, arguments: Arguments, device: torch.device) -> None:
        before = {name: p for name, p in module.named_parameters(recurse=False) if p.is_meta}
        if not before and not any(b.is_meta for b in module.buffers(recurse=False)):
            return
        if arguments.param_init_fn is not None:
            arguments.param_init_fn(module)
        elif callable(reset := getattr(module, "reset_parameters", None)):
            module.to_empty(device=device, recurse=False)
            reset()
        else:
            raise ValueError(
                f"FullyShardedDataParallel: {type(module).__name__} is on the meta device and has "
                "no reset_parameters(); pass param_init_fn"
            )
        for name, meta in before.items():
            if meta in self._tied:
                if self._tied[meta] is None:
                    self._tied[meta] = _torch_private.parameters_of(module)[name]
                setattr(module, name, self._tied[meta])

    def _broadcast(self, module: nn.Module, mesh: DeviceMesh) -> None:
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            sharded = isinstance(tensor, DTensor) or fsdp_param_of(tensor)
            if not sharded and tensor not in self._ignored_params:
                _mesh.over_ranks(tensor, mesh)

    def _cast_buffers(self, module: nn.Module, prefix: str, dtype: torch.dtype | None) -> None:
        for name, buffer in module.named_buffers(recurse=False):
            if dtype is not None and buffer.is_floating_point():
                self.buffer_dtypes[prefix + name] = buffer.dtype
                _torch_private.buffers_of(module)[name] = buffer.to(dtype)
