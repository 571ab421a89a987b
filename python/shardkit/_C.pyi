from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from ._torch_private import Store
from .fsdp._face import Face

torch_version: str

class Error(RuntimeError): ...
class PeerError(Error): ...

class Mesh:
    def __init__(
        self,
        store: Store | None,
        rank: int,
        job_ranks: Sequence[int],
        replicas: int,
        device: torch.device,
        timeout: timedelta,
        master_host: str,
        rank_0_hosts_store: bool,
        make_backend: Callable[[Store, int, int, timedelta], object] | None,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def shards(self) -> int: ...
    @property
    def transport(self) -> str: ...
    def barrier(self) -> None: ...

class Call: ...

class Unit:
    reshard_after_forward: bool | None
    gather_in_backward: bool
    prefetch: int
    sync: bool
    across_replicas: bool
    reshard_after_backward: bool
    divide_factor: float | None
    def __init__(
        self,
        mesh: Mesh,
        type_name: str,
        params: Sequence[tuple[str, Sequence[int], int, Face]],
        children: Sequence[tuple[str, Unit]],
        param_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype | None,
        offload: bool,
        keep_across: int,
    ) -> None: ...
    @staticmethod
    def check_same_everywhere(mesh: Mesh, lines: Sequence[str], problem: str) -> None: ...
    @property
    def name(self) -> str: ...
    def borrow_from(self, lender: Unit) -> None: ...
    def enter(self) -> Call: ...
    def leave(
        self, call: Call, tensors: Sequence[torch.Tensor], may_hide_more: bool, stay_gathered: bool
    ) -> None: ...
    def unwind(self, call: Call) -> None: ...
    def unshard(self) -> None: ...
    def reshard(self) -> None: ...

def show_face(face: Face, whole: bool) -> None: ...
def shard_of(whole: torch.Tensor, dim: int, mesh: Mesh) -> torch.Tensor: ...

class _Step:
    def run(
        self,
        params: list[torch.Tensor],
        states: Mapping[torch.Tensor, Any],
        align: Callable[[torch.Tensor], None],
        complete_state: Callable[[torch.Tensor], dict[str, Any]],
    ) -> None: ...

class AdamStep(_Step):
    def __init__(
        self,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        amsgrad: bool,
        maximize: bool,
        decoupled: bool,
        /,
    ) -> None: ...

class SgdStep(_Step):
    def __init__(
        self,
        lr: float,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
        maximize: bool,
        /,
    ) -> None: ...

def clip(
    params: list[torch.Tensor],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
    align: Callable[[torch.Tensor], None],
    plan: Callable[[list[Any]], tuple[Mesh | None, list[bool]]],
) -> torch.Tensor: ...
def drop_gradients(params: list[torch.Tensor]) -> None: ...
