"""Where a sharded model's time and memory go."""

from torch import nn

from .. import _C
from .._C import UnitSummary
from ._state import states_in

__all__ = ["Summary", "UnitSummary", "summary"]


class Summary(list[UnitSummary]):
    """One entry for each unit. It prints as a table."""

    def __repr__(self) -> str:
        return _C.summary_table(self)


def summary(model: nn.Module, *, reset: bool = False) -> Summary:
    """What each unit in ``model`` has cost this rank. ``reset`` starts the counts again."""
    return Summary(state.unit.summary(reset) for state in states_in(model))
