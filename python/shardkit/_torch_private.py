"""The names of torch's that are not public. Look here first when a new torch breaks something.

The binding also reads ``_local_tensor`` and ``_spec`` of a DTensor, and ``_parameters`` and
``_forward_pre_hooks`` of a module.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.distributed.utils import _apply_to_tensors

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

# Public in torch.distributed, but not to a type checker.
__all__ = ["PrefixStore", "Store", "TCPStore"]

Spec = DTensorSpec
StridedShard = _StridedShard


def make_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size, dtype: torch.dtype
) -> Spec:
    stride = torch.empty(shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), TensorMeta(shape, stride, dtype))


def make_dtensor(local: torch.Tensor, spec: Spec) -> DTensor:
    """Unlike ``from_local``, it records nothing for autograd and makes no view."""
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def spec_of(tensor: DTensor) -> Spec:
    return tensor._spec


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def concatenate_meshes(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes))


def flatten_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._flatten()


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: _T) -> _T:
    """Through the containers that FSDP2 looks into."""
    mapped: _T = _apply_to_tensors(function, value)
    return mapped


def non_persistent_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def default_store() -> Store:
    return dist.distributed_c10d._get_default_store()


def default_timeout() -> timedelta:
    """That of the default process group."""
    group = dist.distributed_c10d._get_default_group()
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            timeout: timedelta = options._timeout
            return timeout
    return timedelta(minutes=10)


def run_wrap_policy(
    policy: Any, root: nn.Module, ignored: set[nn.Module]
) -> dict[nn.Module, dict[str, Any]] | None:
    """The modules that a policy object picks, with their own arguments; None for a function."""
    return policy._run_policy(root, ignored, {}) if hasattr(policy, "_run_policy") else None


def classes_kept_in_full_precision(mixed_precision: Any) -> tuple[type[nn.Module], ...]:
    return tuple(mixed_precision._module_classes_to_ignore)


def hide_from_compiler(function: _F) -> _F:
    """``torch.compile`` breaks its graph at the function, and goes on inside what that calls."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameExecStrategy(
        eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, skip)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "shardkit gathers parameters here"  # type: ignore[attr-defined]
    return function
