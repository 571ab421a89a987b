from collections.abc import Callable, Collection, Sequence
from dataclasses import fields, replace
from typing import Any, overload

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.fsdp import fully_shard as torch_fully_shard

from ._auto_wrap import choose_units, has_forward
from ._build import build_unit
from ._layout import Layout
from ._module import FSDPModule, become_fsdp_module
from ._state import Compression, UnitOptions, state_of

_FULL_PRECISION = MixedPrecisionPolicy()
_NO_OFFLOAD = OffloadPolicy()
_KNOWN_FIELDS = frozenset(
    (
        "param_dtype",
        "reduce_dtype",
        "output_dtype",
        "cast_forward_inputs",
        "param_dtype_override_fn",
    )
)


def shard_modules(
    modules: Sequence[nn.Module], options: UnitOptions, ignored: Collection[nn.Parameter]
) -> None:
    for module in modules:
        name = type(module).__name__
        if state_of(module) is not None:
            raise ValueError(f"fully_shard: this {name} is sharded already")
        if not has_forward(module):
            raise ValueError(f"fully_shard: a {name} has no forward; shard the modules in it")
    # A listed module that lies inside another is simply part of that one.
    inside = (
        {id(m) for module in modules for m in module.modules() if m is not module}
        if len(modules) > 1
        else set()
    )
    roots = [module for module in dict.fromkeys(modules) if id(module) not in inside]
    build_unit(roots, options, ignored)
    for root in roots:
        become_fsdp_module(root)


def _refuse_unknown_fields(policy: MixedPrecisionPolicy) -> None:
    """A later torch may add some."""
    for field in fields(MixedPrecisionPolicy):
        if field.name not in _KNOWN_FIELDS and getattr(policy, field.name) != getattr(
            _FULL_PRECISION, field.name
        ):
            raise NotImplementedError(f"fully_shard: shardkit does not know mp_policy.{field.name}")


@overload
def fully_shard(module: nn.Module, **options: Any) -> FSDPModule: ...
@overload
def fully_shard(module: list[nn.Module], **options: Any) -> list[FSDPModule]: ...
def fully_shard(  # type: ignore[misc]
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
    auto_wrap_policy: Any = None,
    compression: Compression | None = None,
) -> Any:
    """Shards, in place, the parameters of ``module`` that no unit inside it has taken.

    The arguments are those of ``torch.distributed.fsdp.fully_shard``. With ``auto_wrap_policy``, a
    policy from ``shardkit.fsdp.wrap``, the submodules that it picks by class or size become units
    first, with the same arguments. ``compression`` makes the unit's collectives lossy. Every rank
    must call it, with the same model.
    """
    modules = [module] if isinstance(module, nn.Module) else list(module)
    if not modules or not all(isinstance(m, nn.Module) for m in modules):
        raise TypeError("fully_shard: expected a module, or a list of one or more")
    if not isinstance(compression, Compression | None):
        raise TypeError(f"fully_shard: compression must be a Compression, not {compression!r}")
    _refuse_unknown_fields(mp_policy)
    ignored = ignored_params or ()
    if auto_wrap_policy is not None:
        shared = {
            "mesh": mesh,
            "reshard_after_forward": reshard_after_forward,
            "shard_placement_fn": shard_placement_fn,
            "mp_policy": mp_policy,
            "offload_policy": offload_policy,
            "ignored_params": ignored_params,
            "dp_mesh_dims": dp_mesh_dims,
            "compression": compression,
        }
        for root in modules:
            for inner, own in choose_units(root, auto_wrap_policy, ignored).items():
                fully_shard(inner, **(shared | own))
    options = UnitOptions(
        Layout.of(mesh, dp_mesh_dims),
        reshard_after_forward,
        mp_policy,
        isinstance(offload_policy, CPUOffloadPolicy),
        shard_placement_fn,
        getattr(offload_policy, "pin_memory", True),
        compression=compression or Compression(),
    )
    shard_modules(modules, options, ignored)
    return module


def replicate(
    module: nn.Module | list[nn.Module],
    *,
    mesh: DeviceMesh | None = None,
    mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
    offload_policy: OffloadPolicy = _NO_OFFLOAD,
    ignored_params: Collection[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Any:
    """For ``torch.distributed._composable.replicate_with_fsdp``: a unit that is not sharded."""
    layout = Layout.of(mesh, dp_mesh_dims)
    if layout.mesh.ndim != 1 or (dp_mesh_dims is not None and layout.shards):
        raise ValueError("replicate: expected a 1-D mesh, or dp_mesh_dims with no shard dimension")
    options = UnitOptions(
        replace(layout, replicates=True, shards=False),
        False,
        mp_policy,
        isinstance(offload_policy, CPUOffloadPolicy),
        pin_memory=getattr(offload_policy, "pin_memory", True),
    )
    shard_modules(
        [module] if isinstance(module, nn.Module) else module, options, ignored_params or ()
    )
    return module


replicate.state = torch_fully_shard.state  # type: ignore[attr-defined]
fully_shard.state = torch_fully_shard.state  # type: ignore[attr-defined]
