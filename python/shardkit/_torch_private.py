"""The names of torch's that are not public. Look here first when a new torch breaks something.

The binding also reads ``_local_tensor`` and ``_spec`` of a DTensor, and ``_parameters`` and
``_modules`` of a module.
"""

import functools
import inspect
import itertools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY, RegistryItem
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.staging import DefaultStager
from torch.distributed.checkpoint.state_dict import _init_optim_state
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard as torch_fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard
from torch.distributed.utils import _apply_to_tensors, _to_kwargs
from torch.nn.modules.module import _IncompatibleKeys
from torch.utils.checkpoint import CheckpointPolicy

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

# Public in torch.distributed, but not to a type checker.
__all__ = ["PrefixStore", "Store", "TCPStore"]

Spec = DTensorSpec
StridedShard = _StridedShard


def make_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], like: torch.Tensor, dtype: torch.dtype
) -> Spec:
    """With the shape and the memory format of ``like``."""
    pattern = torch.empty_strided(like.shape, like.stride(), device="meta")
    stride = torch.empty_like(pattern).stride()
    return DTensorSpec(mesh, tuple(placements), TensorMeta(like.shape, stride, dtype))


def make_dtensor(local: torch.Tensor, spec: Spec) -> DTensor:
    """Unlike ``from_local``, it records nothing for autograd and makes no view."""
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def spec_of(tensor: torch.Tensor) -> Spec:
    assert isinstance(tensor, DTensor)
    return tensor._spec


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def take_local(tensor: DTensor, source: torch.Tensor) -> None:
    """Has a DTensor share another's values, and lie as it does."""
    tensor._local_tensor, tensor._spec = local_of(source).detach(), spec_of(source)


TENSOR_DATA = vars(torch._C.TensorBase)["data"]


def handle_dtensor_operator(operator: Any, handler: Callable[..., Any]) -> None:
    """The handler gets the operator, args and kwargs. It may return NotImplemented."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers

    def handle(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (result := handler(operator, args, kwargs)) is not NotImplemented:
            return result
        del handlers[operator]
        try:
            return operator(*args, **kwargs)
        finally:
            handlers[operator] = handle

    handlers.setdefault(operator, handle)


def gradient_hooks_of(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The dictionary that their handles remove them from."""
    return tensor._backward_hooks or {}


def set_gradient_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
    """Unlike ``register_hook``, it takes a tensor that is frozen for now."""
    tensor._backward_hooks = OrderedDict({-1: hook})


def restore_hooks(tensor: torch.Tensor) -> None:
    """``swap_tensors`` leaves them on the object, where autograd no longer finds them."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def share_post_accumulate_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    if source._post_accumulate_grad_hooks:
        target._post_accumulate_grad_hooks = source._post_accumulate_grad_hooks


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def concatenate_meshes(meshes: Sequence[DeviceMesh]) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes))


def ranks_spanned_by(meshes: Sequence[DeviceMesh]) -> list[int]:
    """For slices of one mesh: the ranks along all their dimensions. Otherwise those of the job."""
    root = meshes[0]._get_root_mesh()
    if any(mesh._get_root_mesh() != root for mesh in meshes):
        return list(range(dist.get_world_size()))
    grid = root.mesh
    members = torch.cat([mesh.mesh.flatten() for mesh in meshes])
    places = torch.isin(grid, members).nonzero().T
    ranks: list[int] = (
        grid[torch.meshgrid(*map(torch.unique, places), indexing="ij")].flatten().tolist()
    )
    return ranks


def flatten_mesh(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._flatten()


#: What ``spmd_types`` notes on a plain tensor.
SPMD_NOTES = ("_local_type", "_partition_spec")


class SpmdTypes:
    """FSDP2's own reading of a plain parameter's ``spmd_types`` annotations."""

    def __init__(self, param: nn.Parameter, mesh: DeviceMesh | None, dp_mesh_dims: Any) -> None:
        kind: Any = _fsdp_param.FSDPParam
        self._param = object.__new__(kind)
        self._param._module_info = SimpleNamespace(param_name="")
        self._param.is_spmd_types = True
        local_type, partition_spec = map(vars(param).get, SPMD_NOTES)
        info = SimpleNamespace(spmd_mesh=mesh, dp_mesh_dims=dp_mesh_dims)
        stored = self._param._resolve_spmd_types_for_storage(
            param, partition_spec, local_type, info
        )
        self.spec = spec_of(stored)  #: As a DTensor on the mesh.
        self.gradient_placements: tuple[Placement, ...] = self._param._spmd_grad_placements

    @staticmethod
    def annotate(param: torch.Tensor) -> bool:
        return bool(vars(param).get(SPMD_NOTES[0])) and not isinstance(param, DTensor)

    def restore(self, unsharded: torch.Tensor) -> None:
        """For the type checker, if it is on."""
        self._param._restore_spmd_types(unsharded)


def mesh_of_placement(result: Any) -> tuple[DeviceMesh, Any]:
    """The ``mesh`` and ``dp_mesh_dims`` that a ``ShardPlacementResult`` stands for."""
    info = result.mesh_info
    if (dims := getattr(info, "dp_mesh_dims", None)) is not None:
        return info.spmd_mesh, dims
    if (info.replicate_mesh_dim, info.shard_mesh_dim) != (
        (0, 1) if info.mesh.ndim == 2 else (None, 0)
    ):
        raise ValueError(
            "its mesh_info must be of a 1-D mesh, or of one that is (replicate, shard)"
        )
    return info.mesh, None


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: _T) -> _T:
    """Through the containers that FSDP2 looks into."""
    mapped: _T = _apply_to_tensors(function, value)
    return mapped


def inputs_on(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """As FSDP2 moves those of the outermost unit."""
    if not args and not kwargs:
        return args, kwargs
    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, False)
    return moved_args[0], moved_kwargs[0]


#: From torch 2.15 on, FSDP2's ``reduce_dtype=None`` means the parameter's ``grad_dtype``.
REDUCES_IN_OWN_DTYPE = torch.__version__ >= "2.15.0a0"


def pre_hooks_of(module: nn.Module) -> tuple[dict[int, Any], dict[int, bool]]:
    """Its forward pre-hooks, and which of them take keywords."""
    return module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs


MODULE_CALL = nn.Module._call_impl.__code__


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


_communicators = itertools.count()


def nccl_backend(
    store: Store, rank: int, size: int, timeout: timedelta, ranks: list[int], device: torch.device
) -> object:
    """As ``new_group`` makes one. That itself needs all the job's ranks, or has them name the group
    by how many each has made, and pipeline stages shard at their own times."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options(is_high_priority_stream=True)
    options._timeout = timeout
    options.global_ranks_in_group = ranks
    options.group_name = f"shardkit-{next(_communicators)}"
    # In torch 2.16 the class is this one, which binds a GPU as it is made.
    binds = nccl is getattr(torch._C._distributed_c10d, "ProcessGroupNCCL2", None)
    return nccl(store, rank, size, options, *[device] * binds)


def fake_backend(store: Store, rank: int, size: int, *_: object, device: torch.device) -> object:
    """A communicator whose collectives do nothing."""
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def run_wrap_policy(
    policy: Any, root: nn.Module, ignored: set[nn.Module]
) -> dict[nn.Module, dict[str, Any]] | None:
    """The modules that a policy object picks, with their own arguments; None for a function."""
    return policy._run_policy(root, ignored, {}) if hasattr(policy, "_run_policy") else None


def classes_kept_in_full_precision(mixed_precision: Any) -> tuple[type[nn.Module], ...]:
    return tuple(mixed_precision._module_classes_to_ignore)


def wrap_function(module: object, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the original before its arguments."""
    setattr(module, name, functools.partial(wrapper, getattr(module, name)))


RUN_BACKWARD = "_engine_run_backward"
PIPELINE_STAGE = "torch.distributed.pipelining.stage"
WEIGHT_BACKWARD = "stage_backward_weight"


def take_deferred_backward(group: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """Of a pipeline stage's group of weights: the nodes at which its backward for inputs left off,
    each with its gradients, and the weights' nodes."""
    nodes, gradients = group.pop("intermediates"), group.pop("grads", None) or ()
    starts = [pair for pair in zip(nodes, gradients, strict=False) if pair[1] is not None]
    return starts, list(group["params"])


def compiles_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.compiled_autograd_enabled


def without_compiled_autograd() -> AbstractContextManager[None]:
    return torch._dynamo.compiled_autograd._disable()


# Compiling. Importing Dynamo takes a second, so only code that it is tracing does so.


def _skip_frames(function: _F, callees_too: bool) -> _F:
    from torch._C._dynamo import eval_frame

    action = eval_frame._FrameAction
    skip = eval_frame._FrameExecStrategy(
        action.SKIP, action.SKIP if callees_too else action.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, skip)
    return function


def traced_only_inline(function: _F) -> _F:
    """Dynamo may trace into the function from a caller, but never begins a graph at it."""
    return _skip_frames(function, callees_too=False)


def hide_from_compiler(function: _F) -> _F:
    """Dynamo breaks its graph at the function, and compiles nothing that it calls."""
    _skip_frames(function, callees_too=True)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    function._torchdynamo_disable_msg = "shardkit gathers parameters here"  # type: ignore[attr-defined]
    return function


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def while_tracing(function: Callable[[Any], None]) -> None:
    """Has Dynamo run the function now, on its ``ComptimeContext``, instead of tracing it."""
    from torch._dynamo.comptime import comptime

    comptime(function)


def _translator(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def traced_local(context: Any, name: str) -> Any:
    """The real object behind a local variable of the function that called ``while_tracing``."""
    variable = context.get_local(name, stacklevel=1)
    return variable._i_will_not_complain_if_bc_breaks_VariableTracker().realize().value


def traced_node(context: Any, name: str) -> torch.fx.Node:
    node: torch.fx.Node = context.get_local(name, stacklevel=1).as_proxy().node
    return node


def may_break_graph(context: Any) -> bool:
    """Whether a break here leaves the rest compiled, and is no error."""
    output = _translator(context).output
    strict = output.root_tx.one_graph or torch._dynamo.utils._get_error_on_graph_break()
    return not strict and output.is_root_tracer()


def when_graph_is_complete(context: Any, function: Callable[[torch.fx.Graph], None]) -> None:
    finalizers = _translator(context).output.register_finalizer_fns
    if not any(getattr(finalizer, "args", None) == (function,) for finalizer in finalizers):
        finalizers.append(functools.partial(lambda run, module: run(module.graph), function))


def graph_inputs(graph: torch.fx.Graph) -> dict[torch.fx.Node, object]:
    """The real values of those that the graph computes with."""
    return {
        node: node.meta["grapharg"].example
        for node in graph.find_nodes(op="placeholder")
        if node.users and "grapharg" in node.meta
    }


def used_graph_inputs(context: Any) -> dict[torch.fx.Node, object]:
    return graph_inputs(_translator(context).output.root_tracer.graph)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def mutate_while_tracing(function: Callable[..., _T], *args: Any) -> _T:
    """For changes that are undone again, which Dynamo would refuse in a checkpointed region."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function, *args)


@contextmanager
def recomputed_in_backward() -> Iterator[None]:
    """Tags what AOTAutograd traces, as a selective checkpoint does."""
    meta = torch.fx.traceback.current_meta
    before = dict(meta)
    # A value is saved after all if a checkpoint with a higher number uses it.
    meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=sys.maxsize)
    try:
        yield
    finally:
        meta.clear()
        meta.update(before)


# State dicts. These follow nn.Module.state_dict and load_state_dict, one module at a time.

IncompatibleKeys = _IncompatibleKeys
LOADER = "_load_from_state_dict"
FSDP1_WRAPPED = "_fsdp_wrapped_module"
CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"
WRAPPED_NAMES = (CHECKPOINT_WRAPPED, "_orig_mod")


def dtensor_like(pattern: DTensor, local: torch.Tensor) -> DTensor:
    """`local` as this rank's part of a tensor placed as `pattern` is."""
    spec = pattern._spec
    if local.dtype != pattern.dtype:
        meta = TensorMeta(pattern.shape, pattern.stride(), local.dtype)
        spec = DTensorSpec(spec.mesh, spec.placements, meta)
    return make_dtensor(local, spec)


def split_factor_of(placement: Placement) -> int | None:
    """Into how many runs a placement cuts its dimension, to shard each; None if it does not."""
    if isinstance(placement, _StridedShard):
        return int(placement.split_factor)
    return 1 if isinstance(placement, Shard) else None


def has_own_shard_order(tensor: DTensor) -> bool:
    """Whether mesh dimensions cut a tensor dimension in another order than left to right."""
    order = getattr(tensor._spec, "shard_order", None) or ()
    return any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in order)


def is_ordinary_tensor(tensor: torch.Tensor) -> bool:
    """False for a subclass whose data may be elsewhere than in its storage."""
    kind = type(tensor)
    if kind is torch.Tensor or kind is nn.Parameter:
        return True
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not hasattr(
        kind, "local_shards"
    )


def set_note(tensor: torch.Tensor, name: str, value: object) -> None:
    """Sets an attribute of the local tensor that ``torch.save`` leaves out.

    A plain tensor pickles what its ``__getstate__`` returns, and looks that up on the instance.
    """
    if type(local := local_of(tensor)) is torch.Tensor:
        vars(local).update({name: value, "__getstate__": dict})


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """Unlike `named_children`, it lists a child under each of its names."""
    return module._modules


PARAMETERS = "_parameters"


def parameters_of(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The dictionary itself, also while `fsdp._attributes` stands in for it."""
    parameters: Any = module._parameters
    return getattr(parameters, "registered", parameters)  # type: ignore[no-any-return]


def parameters_in(module: nn.Module) -> Iterator[nn.Parameter]:
    for member in module.modules():
        yield from (param for param in parameters_of(member).values() if param is not None)


COMPOSABLE_STATES = (STATE_KEY, REGISTRY_KEY)


def set_fsdp_state(module: nn.Module, state: object) -> None:
    """What torch's ``fully_shard.state(module)`` is to return. ``replicate`` then skips it."""
    vars(module).setdefault(REGISTRY_KEY, {})["fully_shard"] = RegistryItem()
    vars(module).setdefault(STATE_KEY, {})[inspect.unwrap(torch_fully_shard)] = state


def buffers_of(module: nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def saved_buffers_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: buffer
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def versions_of(state: object) -> dict[str, dict[str, Any]] | None:
    """What `Module.state_dict` notes of each module; None for any other mapping."""
    return getattr(state, "_metadata", None)


def set_versions(state: object, versions: dict[str, dict[str, Any]]) -> None:
    state._metadata = versions  # type: ignore[attr-defined]


def begin_state_dict(module: nn.Module, out: Any, prefix: str) -> None:
    """With ``keep_vars``."""
    out._metadata[prefix[:-1]] = {"version": module._version}
    for hook in module._state_dict_pre_hooks.values():
        hook(module, prefix, True)
    module._save_to_state_dict(out, prefix, True)


def end_state_dict(module: nn.Module, out: Any, prefix: str) -> None:
    for hook in module._state_dict_hooks.values():
        result = hook(module, out, prefix, out._metadata[prefix[:-1]])
        if result is not None and result is not out:
            out.clear()
            out.update(result)


def run_own_loader(module: nn.Module, *arguments: Any) -> None:
    module._load_from_state_dict(*arguments)


def run_load_pre_hooks(module: nn.Module, *arguments: Any) -> None:
    for hook in module._load_state_dict_pre_hooks.values():
        hook(*arguments)


def run_load_post_hooks(module: nn.Module, keys: IncompatibleKeys) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, keys)


def has_module_load_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )


def take_empty_step(optimizer: torch.optim.Optimizer) -> None:
    """With zero gradients and a learning rate of zero, unless it has state or gradients."""
    _init_optim_state(optimizer)


def is_low_bit(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is one of torchao's, whose state may be quantised."""
    return hasattr(optimizer, "_new_buffer")


def low_bit_moment(optimizer: Any, parameter: torch.Tensor, key: str) -> torch.Tensor:
    """Zeros, as such an optimizer makes them."""
    moment: torch.Tensor = optimizer._new_buffer(parameter.detach(), key == "exp_avg")
    return moment


def unflatten(flat: dict[str, Any], paths: Any) -> dict[str, Any]:
    return unflatten_state_dict(flat, paths)


def extensions_of(writer: Any) -> Sequence[object]:
    return writer.transforms.extensions  # type: ignore[no-any-return]


def stages_in_background(stager: object) -> bool:
    return isinstance(stager, DefaultStager) and stager._config.use_async_staging


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective, once it is there. Any other tensor is returned."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor
