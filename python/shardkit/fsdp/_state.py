"""What a ``fully_shard`` call leaves on its modules."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _C, _mesh, _torch_private
from .._subclasses import gathers_itself
from .._torch_private import traced_only_inline
from . import _attributes
from ._collectives import Collectives
from ._layout import Layout
from ._param import FSDPParam
from ._unset import UnsetTensors

STATE = "_shardkit_state"

_T = TypeVar("_T")


@dataclass(frozen=True)
class Compression:
    """Lossy collectives for a slow link. Each field is ``torch.int8``, or left out.

    Shards, and so optimizers and checkpoints, keep their precision.
    """

    weights: torch.dtype | None = None  #: For gathers.
    gradients: torch.dtype | None = None  #: For reductions.

    def __post_init__(self) -> None:
        for name, dtype in vars(self).items():
            if dtype not in (None, torch.int8):
                raise ValueError(f"Compression: {name} is {dtype!r}, but only torch.int8 is served")


@dataclass(frozen=True)
class UnitOptions:
    layout: Layout
    reshard_after_forward: bool | int | None = None
    precision: MixedPrecisionPolicy = field(default_factory=MixedPrecisionPolicy)
    offload: bool = False
    placement_fn: Callable[[nn.Parameter], Any] | None = None
    pin_memory: bool = True
    subclasses: bool = False  #: Its parameters are tensor subclasses that gather themselves.
    compression: Compression = field(default_factory=Compression)

    def for_param(self, param: nn.Parameter) -> tuple["UnitOptions", Any]:
        """The options that it asks for, and its placement. They are these unless it needs another
        mesh, keeps its dtype, or gathers itself."""
        layout, dtype = self.layout, self.precision.param_dtype
        placement: Any = self.placement_fn(param) if self.placement_fn else None
        if hasattr(placement, "mesh_info"):
            layout = _layout_of(*_torch_private.mesh_of_placement(placement), self.layout)
            placement = placement.placement
        if override := getattr(self.precision, "param_dtype_override_fn", None):
            wanted = override(param)
            if wanted not in (None, dtype, param.dtype):
                raise ValueError(
                    f"param_dtype_override_fn gave {wanted}, not {dtype} or {param.dtype}"
                )
            dtype = dtype if wanted in (None, dtype) else None
        subclass = gathers_itself(param)
        if (layout, dtype, subclass) == (self.layout, self.precision.param_dtype, self.subclasses):
            return self, placement
        precision = MixedPrecisionPolicy(dtype, self.precision.reduce_dtype, None, False)
        return replace(self, layout=layout, precision=precision, subclasses=subclass), placement


def _layout_of(mesh: DeviceMesh, dims: Any, usual: Layout) -> Layout:
    is_usual = mesh is (usual.outer or usual.mesh) and dims == usual.dims
    return usual if is_usual else Layout.of(mesh, dims)


def state_of(module: nn.Module) -> "UnitState | None":
    return vars(module).get(STATE)


def states_in(module: nn.Module, recurse: bool = True) -> Iterator["UnitState"]:
    modules = module.modules() if recurse else [module]
    states = dict.fromkeys(s for m in modules if (s := state_of(m)) is not None)
    return (each for state in states for each in (state, *state.parts))


def owner_of(fsdp_param: FSDPParam) -> "UnitState | None":
    return None if fsdp_param.owner is None else cast("UnitState | None", fsdp_param.owner())


_living: list["weakref.ref[UnitState]"] = []


def living_states() -> list["UnitState"]:
    """In the order of their making, which is the same on all ranks."""
    return [state for reference in _living.copy() if (state := reference()) is not None]


def living_places(
    places: Sequence[tuple["weakref.ref[nn.Module]", str]],
) -> list[tuple[nn.Module, str]]:
    return [(module, name) for reference, name in places if (module := reference()) is not None]


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _move(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(device)


@traced_only_inline
def _cast_all(dtype: torch.dtype, value: _T) -> _T:
    return _torch_private.map_tensors(partial(_cast, dtype), value)


class UnitState:
    """The modules own it, and it refers to them only weakly."""

    def __init__(
        self,
        mesh: _C.Mesh,
        options: UnitOptions,
        roots: Sequence[nn.Module],
        params: dict[FSDPParam, str],
        keep_across: int,
        host: _C.Mesh | None,
    ) -> None:
        """Every rank must call it. ``params`` are those that the unit is to own, with names.
        ``host`` is a mesh around its own, whose passes it is to share."""
        self.mesh = mesh
        self.options = options
        self.roots = [weakref.ref(root) for root in roots]
        self.members = len(roots)
        self.collectives = Collectives(options.layout)
        self.params: list[FSDPParam] = []
        self.tied_owners: list[UnitState] = []  #: Those that own weights tied to its modules.
        #: For its modules' parameters that need other options, a unit each, which runs
        #: inside this one's calls. Those have no module to themselves, and only ``fixed_places``.
        self.parts: list[UnitState] = []
        self.fixed_places: list[tuple[weakref.ref[nn.Module], str]] | None = None
        #: See ``_direct_calls``. The binding shares this list, so it is changed in place.
        self.direct_call_hooks: list[Any] = []
        # As the last scan found them.
        self.children: list[weakref.ref[UnitState]] = []
        self.ignored_places: list[tuple[weakref.ref[nn.Module], str]] = []
        self.snapshots: list[tuple[Any, ...]] = []

        # Other replicas get the first one's parameters, and a simulated job has no values.
        self.unset = UnsetTensors(mesh.rank < mesh.shards and dist.get_backend() != "fake")
        #: One for each ``summon_full_params`` that is open. It takes the edits into the shards.
        self.summons: list[Callable[[], None]] = []
        self.before_pass: Callable[[_C.Caller], None] | None = None
        self.running: list[int] = []  #: The ids of the modules that are being called.
        self.called: set[int] = set()  #: The ids of a list's modules that have run this time.

        self.unit = _C.Unit(
            mesh,
            ", ".join(type(root).__name__ for root in roots),
            *self._bind(params),
            param_dtype=options.precision.param_dtype,
            reduce_dtype=options.precision.reduce_dtype,
            offload=options.offload,
            pin_memory=options.pin_memory,
            keep_across=keep_across,
            subclasses=options.subclasses,
            reduce_in_own_dtype=_torch_private.REDUCES_IN_OWN_DTYPE,
            compression=(options.compression.weights, options.compression.gradients),
            host=host,
        )
        self._own(params)
        _living.append(weakref.ref(self, _living.remove))

        # For Dynamo, which cannot read the unit.
        self._handle = _C.Handle(self.unit)
        self.handle = self._handle.tensor
        self.device = _mesh.device_of(options.layout.mesh)
        self.on_accelerator = self.device.type != "cpu"
        self.traced = False  #: Whether it is tracing a call of the unit.
        self.mirror_unit()

    def mirror_unit(self) -> None:
        self.nested = self.unit.is_nested
        self.reshards = self.unit.reshards_after_forward

    def set_params(self, params: dict[FSDPParam, str]) -> None:
        """Every rank must call it."""
        self.unit.set_params(*self._bind(params))
        self._own(params)

    def _bind(self, params: dict[FSDPParam, str]) -> tuple[_C.ModuleBinding, list[Any]]:
        # Kept here, so that the cycle collector finds what it holds.
        self._binding = _C.ModuleBinding(
            FSDPParam, tuple(params), self.direct_call_hooks, _attributes.show_all, self.collectives
        )
        return self._binding, [
            (name, p.shape, p.dim, p.index if owner_of(p) is self else None)
            for p, name in params.items()
        ]

    def _own(self, params: dict[FSDPParam, str]) -> None:
        for fsdp_param in self.params:
            fsdp_param.owner = None
        self.params = list(params)
        for index, (fsdp_param, name) in enumerate(params.items()):
            fsdp_param.owner, fsdp_param.index, fsdp_param.name = weakref.ref(self), index, name
        FSDPParam.generation += 1

    def tree(self) -> Iterator["UnitState"]:
        yield self
        for reference in self.children:
            if (child := reference()) is not None:
                yield from child.tree()

    def living_ignored_places(self) -> list[tuple[nn.Module, str]]:
        return living_places(self.ignored_places)

    def is_unchanged(self) -> bool:
        """Whether its modules have the parameters and children that the last scan found."""
        return _C.snapshots_fit(FSDPParam, self.snapshots)

    def may_have_gained(self, params: Sequence[torch.Tensor]) -> bool:
        if self.is_unchanged():
            return False
        roots = [root for reference in self.roots if (root := reference()) is not None]
        return not set(map(id, params)).isdisjoint(id(p) for r in roots for p in r.parameters())

    @traced_only_inline
    def move_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if torch.compiler.is_dynamo_compiling():
            return _torch_private.map_tensors(partial(_move, self.device), (args, kwargs))
        return _torch_private.inputs_on(self.device, args, kwargs)

    @traced_only_inline
    def cast_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        precision = self.options.precision
        if precision.param_dtype is None or not precision.cast_forward_inputs:
            return args, kwargs
        return _cast_all(precision.param_dtype, (args, kwargs))

    @traced_only_inline
    def cast_output(self, output: Any) -> Any:
        dtype = self.options.precision.output_dtype
        return output if dtype is None else _cast_all(dtype, output)
