"""Stands in for ``torch.distributed.fsdp.wrap``. The policies are torch's own."""

from torch.distributed.fsdp.wrap import *  # noqa: F403
from torch.distributed.fsdp.wrap import __all__ as __all__
