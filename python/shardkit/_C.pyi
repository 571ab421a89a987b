from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from enum import Enum
from typing import Any, Final

import torch

from ._torch_private import Store
from .checkpoint._objects import Objects

__version__: str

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
    def any(self, operation: str, mine: bool) -> bool: ...
    def all_equal(self, operation: str, mine: str) -> bool: ...

class Call:
    def leave(
        self, tensors: Sequence[torch.Tensor], may_hide_more: bool, stay: bool, /
    ) -> None: ...
    def unwind(self) -> None: ...

class ModuleBinding:
    def __init__(
        self,
        param_type: type,
        params: tuple[object, ...],
        direct_call_hooks: list[Any],
        show_attributes: Callable[[Any, bool], None],
        /,
    ) -> None: ...

# For each: its name, shape and dimension, and its number if the unit has it already.
_Params = Sequence[tuple[str, Sequence[int], int, int | None]]

class Caller(Enum):
    FORWARD = 0
    UNSHARD = 1
    COMPILED_GRAPH = 2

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
    zeros_for_unused: bool
    divide_factor: float | None
    def __init__(
        self,
        mesh: Mesh,
        type_name: str,
        binding: ModuleBinding,
        params: _Params,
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
    def set_tied_owners(self, owners: Sequence[Unit]) -> None: ...
    def set_params(self, binding: ModuleBinding, params: _Params) -> None: ...
    def set_children(self, children: Sequence[tuple[str, Unit]]) -> None: ...
    def set_before_pass(self, function: Callable[[Caller], None]) -> None: ...
    @property
    def is_idle(self) -> bool: ...
    @property
    def has_pending(self) -> bool: ...
    @property
    def is_held(self) -> bool: ...
    def shows_attribute(self, param: int) -> bool: ...
    def check_synced(self, params: Sequence[int]) -> None: ...
    def before_step(self, params: Sequence[int]) -> None: ...
    def keep_writes(self) -> None: ...
    def finish_backward(self) -> None: ...
    def enter(self) -> Call: ...
    def unshard(self) -> None: ...
    def reshard(self) -> None: ...
    def reset_iter_state(self) -> None: ...

class Handle:
    def __init__(self, unit: Unit) -> None: ...
    @property
    def tensor(self) -> torch.Tensor: ...

def enter_eagerly(handle: torch.Tensor) -> list[torch.Tensor]: ...
def leave_eagerly(
    token: torch.Tensor, outputs: Sequence[torch.Tensor], may_hide_more: bool
) -> None: ...
def summary_table(units: Sequence[UnitSummary]) -> str: ...
def snapshots_fit(param_type: type, snapshots: list[tuple[Any, ...]]) -> bool: ...
def watch_alias(alias: torch.Tensor, local: torch.Tensor) -> None: ...
def report_edit(local: torch.Tensor) -> None: ...
def copy_in_format(
    rows: torch.Tensor, strides: Sequence[int], shape: Sequence[int], device: torch.device
) -> torch.Tensor: ...
def shard_of(full: torch.Tensor, dim: int, mesh: Mesh) -> torch.Tensor: ...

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
    plan: Callable[[list[Any]], tuple[Mesh | None, list[bool], list[str]]],
) -> torch.Tensor: ...
def drop_gradients(params: list[torch.Tensor]) -> None: ...

# State dicts and checkpoints. Paths of files are bytes.

KEPT_GROUP_KEYS: frozenset[str]

class Role(Enum):
    VALUE = 0
    PARAMETER = 1
    BUFFER = 2

class LoadMode(Enum):
    OWN_KEYS = 1
    SAVED_KEYS = 2
    AS_SAVED = 3
    NOTHING = 4

class TensorNode: ...

class Tagged:
    tag: Final[str]
    inner: Final[Any]
    def __init__(self, tag: str, inner: object, /) -> None: ...

class ByRank:
    values: Final[dict[int, Any]]
    def __init__(self, values: dict[int, Any], /) -> None: ...

class Layout:
    def __init__(
        self, shape: list[int], parts: list[tuple[list[int], list[int], list[int]]], /
    ) -> None: ...

class StateDict:
    def add(self, local: torch.Tensor, layout: Layout | None, role: Role, /) -> TensorNode: ...
    def tensors_from(self, first: int, /) -> list[tuple[torch.Tensor, int | None]]: ...
    def tree(self, tensors: list[torch.Tensor], /) -> Any: ...
    def set_tree(self, tree: object, /) -> None: ...
    def request_mode(self, path: tuple[Any, ...], mode: LoadMode, /) -> None: ...
    def request_optimizer(
        self, path: tuple[Any, ...], flat: bool, parameters: list[tuple[Any, Any, bool]], /
    ) -> None: ...

class ParameterNames:
    def __init__(
        self, models: list[tuple[str, list[tuple[str, int]]]], optimizers: list[list[list[int]]], /
    ) -> None: ...
    def groups(self) -> list[list[Any]]: ...
    def assign(
        self, saved: dict[str, Any], strict: bool, /
    ) -> tuple[list[dict[str, Any] | None], dict[Any, Any], dict[str, Any], list[str]]: ...

class SaveJob:
    def outcome(self) -> bytes | None: ...
    def mark_told(self) -> bool: ...

class Source:
    def world_size(self) -> int: ...
    def require_sure_shapes(self) -> None: ...
    def show_buffers_of(self, rank: int, world_size: int, /) -> None: ...
    def tree(self, tensors: list[Any], /) -> Any: ...
    def tensors(self) -> list[tuple[torch.dtype, list[int]]]: ...
    def read(self, position: int, offsets: list[int], sizes: list[int], /) -> torch.Tensor: ...

class State:
    def __init__(self, objects: Objects, /) -> None: ...

class Options:
    def __init__(self, mesh: Mesh, warn: Callable[[str], None], /) -> None: ...

class Backup:
    def add(self, tensor: torch.Tensor, /) -> None: ...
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
        warn: Callable[[str], None],
        /,
    ) -> None: ...
    def resume(self, state: State, /) -> int | None: ...
    def save(self, state: State, step: int, metrics: dict[str, float], /) -> None: ...
    def save_if_terminated(self, state: State, step: int, /) -> bool: ...
    def wait(self) -> None: ...
    def steps(self) -> list[int]: ...
    def best_step(self) -> int | None: ...
    def path(self, step: int, /) -> bytes: ...

def agree(mesh: Mesh, operation: str, reason: bytes | None, /) -> None: ...
def save(state: State, path: bytes, options: Options, /) -> None: ...
def start_save(state: State, path: bytes, mesh: Mesh, /) -> SaveJob: ...
def finish_saves() -> bool: ...
def heed_sigterm_only_from(owner: int) -> None: ...
def open_source(path: bytes, mesh: Mesh, /) -> Source: ...
def load(state: State, path: bytes, options: Options, /) -> None: ...
def apply_all(changes: Sequence[Callable[[], object]], /) -> None: ...
def flatten(nested: dict[str, Any], /) -> dict[str, Any]: ...
def broadcast_full(
    full: torch.Tensor,
    local: torch.Tensor,
    layout: Layout | None,
    send: Callable[[torch.Tensor], object],
    buffer: torch.Tensor,
    /,
) -> None: ...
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
