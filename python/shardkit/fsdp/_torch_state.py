"""The private state of FSDP2 that torch's pipelines read, served by the engine.

A name that is not here raises; none returns a dummy.
"""

from ._state import UnitState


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
