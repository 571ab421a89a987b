"""Sharded training and distributed checkpoints, under PyTorch's own interfaces.

Replace ``torch.distributed`` by ``shardkit`` in the imports of ``fsdp`` and ``checkpoint``.
"""

import torch

_REBUILD = "run `make build` with the torch that you use"

try:
    from ._C import Error, PeerError
    from ._C import torch_version as _built_for
except ImportError as error:
    raise ImportError(
        f"shardkit's extension is not built for torch {torch.__version__}; {_REBUILD}"
    ) from error

if _built_for != str(torch.__version__):
    raise ImportError(
        f"shardkit was built for torch {_built_for}, not {torch.__version__}; {_REBUILD}"
    )

__all__ = ["Error", "PeerError"]
