"""Sharded training and distributed checkpoints, under PyTorch's own interfaces.

Replace ``torch.distributed`` by ``shardkit`` in the imports of ``fsdp`` and ``checkpoint``.
"""

from . import _check_build

_check_build.check_build()

from ._C import Error, PeerError, __version__  # noqa: E402

__all__ = ["Error", "PeerError", "__version__"]
