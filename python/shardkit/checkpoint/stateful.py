"""Stands in for `torch.distributed.checkpoint.stateful`. The protocol is PyTorch's own."""

from torch.distributed.checkpoint.stateful import Stateful

__all__ = ["Stateful"]
