"""The private state of FSDP that torch's pipelines and trainers read, served by the engine.

A name that is not here raises; none returns a dummy.
"""

from collections.abc import Iterable

import torch

from ._state import UnitState


class FlatParams:
    """Stands for all of a wrapper's flat parameters that are trained, and for their handle.

    Accelerate casts those to float32 by ``flat.data = flat.data.to(dtype)``.
    """

    __slots__ = ("_fqns", "_orig_param_dtype", "device", "dtype", "params")

    requires_grad = True

    def __init__(self, states: Iterable[UnitState]) -> None:
        trained = [s.params for s in states if any(p.sharded.requires_grad for p in s.params)]
        floats = [p for params in trained for p in params if p.sharded.is_floating_point()]
        self.params = [p.sharded for p in floats]
        self._fqns = [p.name for p in floats]
        self.dtype = next((p.dtype for p in self.params if p.dtype != torch.float32), torch.float32)
        self.device = next((p.device for p in self.params), None)

    def to(self, dtype: torch.dtype) -> list[torch.Tensor]:
        return [param.data.to(dtype) for param in self.params]

    def _set_data(self, values: list[torch.Tensor]) -> None:
        for param, value in zip(self.params, values, strict=True):
            param.data = value

    data = property(lambda self: self, _set_data)


class TorchParamGroup:
    __slots__ = ("_root", "_state")

    def __init__(self, state: UnitState, root: UnitState) -> None:
        self._state = state
        self._root = root

    def post_backward(self) -> None:
        """All units are reduced at the first call, so that they share buckets."""
        if self._state.unit.sync and self._state.unit.has_pending:
            self._root.unit.finish_backward()


class TorchState:
    __slots__ = ("_root", "_state")

    def __init__(self, state: UnitState, root: UnitState | None = None) -> None:
        self._state = state
        self._root = root or state

    @property
    def _state_ctx(self) -> "TorchState":
        return self

    @property
    def all_states(self) -> list["TorchState"]:
        return [TorchState(state, self._root) for state in self._root.tree()]

    @property
    def _fsdp_param_groups(self) -> list[TorchParamGroup]:
        return [TorchParamGroup(self._state, self._root)] if self._state.params else []

    @property
    def _fsdp_param_group(self) -> TorchParamGroup | None:
        return next(iter(self._fsdp_param_groups), None)

    def _root_post_backward_final_callback(self) -> None:
        self._root.unit.finish_backward()
