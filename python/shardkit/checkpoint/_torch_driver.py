"""Hands a call to PyTorch's own driver, for a planner, storage or stager that is the user's."""

from collections.abc import Mapping
from typing import Any

from torch.distributed.checkpoint.state_dict_loader import load as torch_load
from torch.distributed.checkpoint.state_dict_saver import async_save as torch_async_save
from torch.distributed.checkpoint.state_dict_saver import save as torch_save
from torch.distributed.checkpoint.stateful import Stateful

from shardkit import _C
from shardkit import _torch_private as private
from shardkit.checkpoint._describe import optimizers_in
from shardkit.checkpoint._optimizer import LAST_LAYOUTS, OptimizerStateDict


def save(state: Any, format: str | None, background: bool, **arguments: Any) -> Any:
    if format not in (None, "dcp"):
        raise _C.Error(
            f"format={format!r} needs PyTorch's default planner, writer and stager, "
            "use_collectives, and a path or an s3:// URL; leave it out, and the writer decides"
        )
    _C.wait_for_saves()
    return (torch_async_save if background else torch_save)(state, **arguments)


def _add_optimizer_state(state: Mapping[Any, Any]) -> None:
    """That driver fills only the entries that are there, and relies on PyTorch's getter to have
    taken a step of size zero. So the optimizers that ours was asked about take it now."""
    if isinstance(state, OptimizerStateDict):
        return state.add_initial_state()
    for value in state.values():
        if isinstance(value, Mapping):
            _add_optimizer_state(value)
        elif isinstance(value, Stateful):
            fresh = [(o, vars(o).get(LAST_LAYOUTS)) for o in optimizers_in(value) if not o.state]
            if fresh:
                value.state_dict()
            for optimizer, before in fresh:
                if vars(optimizer).get(LAST_LAYOUTS) is not before:
                    private.take_empty_step(optimizer)
    return None


def load(state: Any, **arguments: Any) -> None:
    _C.wait_for_saves()
    _add_optimizer_state(state)
    torch_load(state, **arguments)
