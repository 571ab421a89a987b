from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Final

import torch

from ._torch_private import Store
from .fsdp._face import Face

__version__: str
KEPT_GROUP_KEYS: frozenset[str]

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
        trains: bool = True,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def shards(self) -> int: ...

class Call: ...

class UnitSummary:
    name: Final[str]
    gathers: Final[int]
    reductions: Final[int]
    bytes_gathered: Final[int]
    bytes_reduced: Final[int]
    gather_seconds: Final[float]
    reduce_seconds: Final[float]
    shard_bytes: Final[int]
    whole_bytes: Final[int]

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
        pin_memory: bool,
        keep_across: int,
    ) -> None: ...
    @staticmethod
    def check_same_everywhere(mesh: Mesh, lines: Sequence[str], problem: str) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def is_nested(self) -> bool: ...
    @property
    def reshards_after_forward(self) -> bool: ...
    def set_memory_budget(self, spare_bytes: int) -> None: ...
    def summary(self, reset: bool) -> UnitSummary: ...
    def borrow_from(self, lender: Unit) -> None: ...
    def enter(self) -> Call: ...
    def leave(
        self, call: Call, tensors: Sequence[torch.Tensor], may_hide_more: bool, stay_gathered: bool
    ) -> None: ...
    def unwind(self, call: Call) -> None: ...
    def unshard(self) -> None: ...
    def reshard(self) -> None: ...
    def reset_iter_state(self) -> None: ...

class Handle:
    def __init__(self, unit: Unit) -> None: ...
    @property
    def tensor(self) -> torch.Tensor: ...

def enter_eagerly(handle: torch.Tensor) -> list[torch.Tensor]: ...
def leave_eagerly(
    ticket: torch.Tensor, outputs: Sequence[torch.Tensor], may_hide_more: bool
) -> None: ...
def summary_table(units: Sequence[UnitSummary]) -> str: ...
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

# Checkpoints. `mark` is the class shardkit.checkpoint._values.Mark, and paths are bytes.

class Layout:
    def __init__(
        self, shape: list[int], parts: list[tuple[list[int], list[int], list[int]]], /
    ) -> None: ...

class StateDict:
    def __init__(
        self, tree: object, leaves: list[tuple[torch.Tensor, Layout | None, bool]], /
    ) -> None: ...

class SaveJob:
    def outcome(self) -> bytes | None: ...
    def mark_told(self) -> bool: ...

class Source:
    def world_size(self) -> int: ...
    def show_buffers_of(self, rank: int, world_size: int, /) -> None: ...
    def tree(self, mark: type, /) -> Any: ...
    def describe(self, position: int, /) -> tuple[torch.dtype, list[int]]: ...
    def read(self, position: int, offsets: list[int], sizes: list[int], /) -> torch.Tensor: ...

class Match:
    def tree(self, mark: type, /) -> Any: ...
    def warnings(self) -> list[str]: ...
    def filled(self) -> list[int]: ...
    def new_tensors(self) -> list[tuple[torch.Tensor, int | None]]: ...
    def read(self, source: Source, mesh: Mesh, /) -> None: ...

class Backup:
    def __init__(self, tensors: list[torch.Tensor], /) -> None: ...
    def put_back(self) -> None: ...

class Manager:
    def __init__(
        self,
        root: bytes,
        mesh: Mesh,
        keep_last: int,
        keep_best: int,
        metric: str,
        higher_is_better: bool,
        background: bool,
        catch_sigterm: bool,
        /,
    ) -> None: ...
    def take_warnings(self) -> list[str]: ...
    def open_newest(self) -> tuple[int, Source] | None: ...
    def save(self, state: StateDict, step: int, metrics: dict[str, float], /) -> None: ...
    def save_if_terminated(self, step: int, save_step: Callable[[], None], /) -> bool: ...
    def wait(self) -> None: ...
    def steps(self) -> list[int]: ...
    def best_step(self) -> int | None: ...
    def path(self, step: int, /) -> bytes: ...

def agree(mesh: Mesh, operation: str, reason: bytes | None, /) -> None: ...
def any_rank(mesh: Mesh, operation: str, mine: bool, /) -> bool: ...
def save(state: StateDict, path: bytes, mesh: Mesh, /) -> list[str]: ...
def start_save(state: StateDict, path: bytes, mesh: Mesh, /) -> SaveJob: ...
def finish_saves() -> bool: ...
def heed_sigterm_only_from(owner: int) -> None: ...
def match_groups(
    live: list[list[Any]],
    saved: list[list[Any]],
    aliases: dict[Any, Any],
    have_same_options: Callable[[int, int], bool],
    strict: bool,
    /,
) -> tuple[list[tuple[int | None, list[Any]]], list[str]]: ...
def open_source(path: bytes, mesh: Mesh, /) -> Source: ...
def match(wanted: StateDict, source: Source, mesh: Mesh, /) -> Match: ...
def convert(
    source: bytes,
    destination: bytes,
    format: str | None,
    include: list[str],
    exclude: list[str],
    strip_prefix: str,
    dtype: torch.dtype | None,
    max_file_bytes: int | None,
    /,
) -> tuple[str, int, int, list[str], list[str]]: ...
