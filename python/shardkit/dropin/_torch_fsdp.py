"""Makes sure that no model of the job is sharded by PyTorch's own engine."""

import gc
from typing import Any, NoReturn

from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from shardkit import _C

_ADVICE = "Call dropin.install() first, or run the program with python -m shardkit.dropin"


def refuse_if_used() -> None:
    if any(issubclass(type(o), (FSDPState, FullyShardedDataParallel)) for o in gc.get_objects()):
        raise _C.Error(f"dropin.install() comes too late: PyTorch has sharded a model. {_ADVICE}")


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise _C.Error(
        "PyTorch's own FSDP was reached, through a name or a subclass that was bound before the "
        f"drop-in was installed. {_ADVICE}"
    )


def refuse_from_now_on() -> None:
    FSDPState.init = _refuse  # type: ignore[method-assign]
    FullyShardedDataParallel.__init__ = _refuse  # type: ignore[method-assign]
