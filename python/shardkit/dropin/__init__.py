"""Has PyTorch's own names for FSDP, state dicts and DCP lead to shardkit.

torchrun --nproc-per-node 8 -m shardkit.dropin train.py
"""

import os
import sys
from pathlib import Path

import torch.distributed as dist

from shardkit import __version__
from shardkit.dropin._names import replacements
from shardkit.dropin._rebind import rebind
from shardkit.dropin._torch_fsdp import refuse_from_now_on, refuse_if_used

__all__ = ["install"]

_STARTUP = Path(__file__).with_name("_startup")
#: Set for the processes that this one starts: the Python environment in which they install it too.
_INHERITED = "SHARDKIT_DROPIN"
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")

_installed: list[bool] = []


def _rank() -> int:
    if dist.is_initialized():
        return dist.get_rank()
    return next((int(os.environ[name]) for name in _RANKS if os.environ.get(name)), 0)


def install() -> None:
    """For this process and those that it starts. Call it before any model is sharded.

    Names that modules have imported already are mended. If one cannot be, it raises and changes
    nothing. A second call does nothing.
    """
    if _installed:
        return
    refuse_if_used()
    rebind(replacements())
    refuse_from_now_on()
    _installed.append(True)
    if os.environ.get(_INHERITED) == sys.prefix:
        return
    os.environ[_INHERITED] = sys.prefix
    paths = (str(_STARTUP), os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if _rank() == 0:
        print(f"shardkit {__version__} stands in for PyTorch's FSDP and DCP", file=sys.stderr)
