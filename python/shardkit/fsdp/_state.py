"""What a ``fully_shard`` call leaves on its modules, and how they are called."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from .. import _C, _mesh, _torch_private
from .._torch_private import hide_from_compiler, traced_only_inline
from ._face import Face
from ._guard import unwind_interrupted
from ._layout import Layout
from ._outputs import find_tensors
from ._traced import run_traced
from ._unset_buffers import UnsetBuffers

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


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


@traced_only_inline
def _cast_all(dtype: torch.dtype, value: _T) -> _T:
    return _torch_private.map_tensors(partial(_cast, dtype), value)


class UnitState:
    """The modules own it, and it refers to them only weakly."""

    def __init__(
        self,
        unit: _C.Unit,
        options: UnitOptions,
        faces: list[Face],
        ignored: list[nn.Parameter],
        members: int,
    ) -> None:
        self.unit = unit
        self.options = options
        self.faces = faces
        self.ignored = ignored
        self.lenders: list[UnitState] = []
        self.unset_buffers = UnsetBuffers()
        self.running: list[int] = []  #: The ids of the modules that are being called.
        self.members = members
        self._called: set[int] = set()
        for face in faces:
            face.owner = weakref.ref(self)

        # For Dynamo, which cannot read the unit.
        self._handle = _C.Handle(unit)
        self.handle = self._handle.tensor
        self.device = _mesh.device_of(options.layout.mesh)
        self.traced = False  #: Whether it is tracing a call of the unit.
        self.mirror_unit()

    def mirror_unit(self) -> None:
        self.nested = self.unit.is_nested
        self.reshards = self.unit.reshards_after_forward

    def borrow_from(self, lender: "UnitState") -> None:
        if lender is not self and lender not in self.lenders:
            self.unit.borrow_from(lender.unit)
            self.lenders.append(lender)

    def reshard(self) -> None:
        unwind_interrupted()
        self.unit.reshard()

    @traced_only_inline
    def run(self, module: nn.Module, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a function of one of the unit's modules with the unit gathered."""
        if torch.compiler.is_dynamo_compiling():
            return run_traced(self, function, args, kwargs)
        unwind_interrupted()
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
        if self.unset_buffers.watched:
            self.unset_buffers.warn()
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
            if not stay_gathered:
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
            return True
        self._called.clear()
        return False
