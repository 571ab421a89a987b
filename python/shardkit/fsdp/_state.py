"""What a ``fully_shard`` call leaves on its modules, and how they are called."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _C, _mesh, _torch_private
from .._torch_private import hide_from_compiler, traced_only_inline
from ._face import Face
from ._guard import unwind_interrupted
from ._layout import Layout
from ._outputs import find_tensors
from ._traced import run_traced
from ._unset import UnsetTensors

STATE = "_shardkit_state"

_T = TypeVar("_T")


@dataclass(frozen=True)
class UnitOptions:
    layout: Layout
    reshard_after_forward: bool | int | None = None
    precision: MixedPrecisionPolicy = field(default_factory=MixedPrecisionPolicy)
    offload: bool = False
    placement_fn: Callable[[nn.Parameter], Any] | None = None
    pin_memory: bool = True


def state_of(module: nn.Module) -> "UnitState | None":
    return vars(module).get(STATE)


def states_in(module: nn.Module, recurse: bool = True) -> Iterator["UnitState"]:
    modules = module.modules() if recurse else [module]
    return iter({id(s): s for m in modules if (s := state_of(m)) is not None}.values())


_living: list["weakref.ref[UnitState]"] = []
_unfinished_lists: "weakref.WeakSet[UnitState]" = weakref.WeakSet()


def living_states() -> list["UnitState"]:
    """In the order of their making, which is the same on all ranks."""
    return [state for reference in _living.copy() if (state := reference()) is not None]


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


@traced_only_inline
def _cast_all(dtype: torch.dtype, value: _T) -> _T:
    return _torch_private.map_tensors(partial(_cast, dtype), value)


class UnitState:
    """The modules own it, and it refers to them only weakly."""

    def __init__(
        self, unit: _C.Unit, mesh: _C.Mesh, options: UnitOptions, roots: Sequence[nn.Module]
    ) -> None:
        self.unit = unit
        self.mesh = mesh
        self.options = options
        self.roots = [weakref.ref(root) for root in roots]
        self.members = len(roots)
        self.faces: list[Face] = []
        self.lenders: list[UnitState] = []
        # As the last survey found them.
        self.children: list[weakref.ref[UnitState]] = []
        self.ignored_places: list[tuple[weakref.ref[nn.Module], str]] = []
        self.outlines: list[tuple[Any, ...]] = []

        # Other replicas get the first one's parameters, and a simulated job has no values.
        self.unset = UnsetTensors(mesh.rank < mesh.shards and dist.get_backend() != "fake")
        #: One for each ``summon_full_params`` that is open. It takes the edits into the shards.
        self.summons: list[Callable[[], None]] = []
        self.before_pass: Callable[[_C.Caller], None] | None = None
        self.running: list[int] = []  #: The ids of the modules that are being called.
        self._called: set[int] = set()  #: Of a list, those that have been since it was gathered.
        _living.append(weakref.ref(self, _living.remove))

        # For Dynamo, which cannot read the unit.
        self._handle = _C.Handle(unit)
        self.handle = self._handle.tensor
        self.device = _mesh.device_of(options.layout.mesh)
        self.traced = False  #: Whether it is tracing a call of the unit.
        self.mirror_unit()

    def mirror_unit(self) -> None:
        self.nested = self.unit.is_nested
        self.reshards = self.unit.reshards_after_forward

    def own(self, faces: dict[Face, str]) -> None:
        for face in self.faces:
            face.owner = None
        self.faces = list(faces)
        for index, (face, name) in enumerate(faces.items()):
            face.owner, face.index, face.name = weakref.ref(self), index, name
        Face.generation += 1

    def detach(self, unit: int) -> None:
        """Forgets where its modules had their parameters, and takes its guards off them."""
        for owner in (self, *self.lenders):
            for face in owner.faces:
                face.places = [place for place in face.places if place.unit != unit]
                face.guards = [
                    entry for entry in face.guards if not entry[1].leave(self, entry[0]())
                ]

    def tree(self) -> Iterator["UnitState"]:
        yield self
        for reference in self.children:
            if (child := reference()) is not None:
                yield from child.tree()

    def living_ignored_places(self) -> list[tuple[nn.Module, str]]:
        places = [(reference(), name) for reference, name in self.ignored_places]
        return [(module, name) for module, name in places if module is not None]

    def may_have_gained(self, params: Sequence[torch.Tensor]) -> bool:
        if _C.outlines_fit(self.outlines):
            return False
        roots = [root for reference in self.roots if (root := reference()) is not None]
        return not set(map(id, params)).isdisjoint(id(p) for r in roots for p in r.parameters())

    def reshard(self) -> None:
        unwind_interrupted()
        self.unit.reshard()

    @traced_only_inline
    def run(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a function of one of the unit's modules with the unit gathered."""
        if torch.compiler.is_dynamo_compiling():
            return run_traced(self, function, args, kwargs)
        unwind_interrupted()
        if _unfinished_lists and not self.nested and self.unit.is_idle:
            self._finish_lists(None)  # Their members were called on their own.
        call = self.unit.enter()
        self.running.append(id(module))
        try:
            args, kwargs = self.prepare(args, kwargs)
            output = function(*args, **kwargs)
        except BaseException:
            self.unit.unwind(call)
            raise
        finally:
            self.running.pop()
        return self.finish(call, output, self._expects_another_member(module))

    @hide_from_compiler
    def prepare(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return self.cast_inputs(args, kwargs)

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

    @hide_from_compiler
    def finish(self, call: _C.Call, output: Any, stay_gathered: bool = False) -> Any:
        try:
            if _unfinished_lists and not self.nested:
                output = self._finish_lists(output)
            output = self.cast_output(output)
            tensors, may_hide_more = (
                ([output], False) if type(output) is torch.Tensor else find_tensors(output)
            )
        except BaseException:
            self.unit.unwind(call)
            raise
        self.unit.leave(call, tensors, may_hide_more, stay_gathered)
        return output

    @hide_from_compiler
    def _expects_another_member(self, module: nn.Module) -> bool:
        if self.members == 1:
            return False
        if id(module) in self._called:
            self._called.clear()
        self._called.add(id(module))
        if len(self._called) < self.members:
            _unfinished_lists.add(self)
            return True
        self._called.clear()
        _unfinished_lists.discard(self)
        return False

    def _finish_lists(self, output: Any) -> Any:
        """As in FSDP2, a list that has run only in part ends with the model, and casts for it."""
        for state in reversed(list(self.tree())):
            if state is not self and state in _unfinished_lists:
                _unfinished_lists.discard(state)
                state._called.clear()
                output = state.cast_output(output)
        return output
