"""Finds what a graph would get wrong about a unit. Dynamo runs these while it traces."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from .. import _C, _torch_private
from ._operators import ops
from ._param import FSDPParam, fsdp_param_of
from ._state import owner_of


def _param_if_sharded(tensor: object) -> FSDPParam | None:
    fsdp_param = fsdp_param_of(tensor) if isinstance(tensor, nn.Parameter) else None
    return fsdp_param if fsdp_param is not None and fsdp_param.sharded is tensor else None


def _value_of(node: fx.Node) -> Tensor | None:
    value = node.meta.get("example_value")
    return value if isinstance(value, Tensor) else None


def _stays(state: Any) -> bool:
    """Whether FSDP2 may leave the unit unsharded after a call."""
    return not state.reshards or state.members > 1


def before_call(context: Any) -> None:
    state = _torch_private.traced_local(context, "state")
    if state.unit.is_idle:
        state.before_pass(_C.Caller.FORWARD)
    # A graph writes to its inputs only at its end, so a gather would miss an earlier write.
    if any(map(_param_if_sharded, _torch_private.used_graph_inputs(context).values())):
        context.graph_break(
            "shardkit cannot call a unit in a graph that has already used a sharded parameter"
        )
    if not _stays(state):
        return
    if _torch_private.may_break_graph(context):
        context.graph_break("only the engine can show a unit's weights unsharded after its call")
    _torch_private.when_graph_is_complete(context, _refuse_computing_with_shards)


def after_call(context: Any) -> None:
    """The graph's unsharded parameters are its own copies, so a write to one would be lost."""
    token = _torch_private.traced_node(context, "token")
    unsharded = [node for node in token.all_input_nodes[0].users if node.target is operator.getitem]
    storages = {_torch_private.storage_id(v) for v in map(_value_of, unsharded) if v is not None}
    node = token.next
    while node.op != "root":
        value = _value_of(node)
        edited = (
            type(value).__name__ == "FakeTensor"
            and value is not None
            and _torch_private.version_of(value) > 0
            and _torch_private.storage_id(value) in storages
        )
        if edited or (node.target is Tensor.set_ and node.args[0] in unsharded):
            context.graph_break("shardkit cannot keep a write to a weight inside a graph")
        node = node.next


def _refuse_computing_with_shards(graph: fx.Graph) -> None:
    """FSDP2 would show these unsharded. Gathered by `full_tensor`, a weight gets one rank's
    gradient, which is right for a penalty and wrong once it meets that rank's activations."""
    weights: dict[fx.Node, FSDPParam] = {}
    for node, tensor in _torch_private.graph_inputs(graph).items():
        fsdp_param = _param_if_sharded(tensor)
        state = None if fsdp_param is None else owner_of(fsdp_param)
        if (
            fsdp_param is not None
            and state is not None
            and fsdp_param.sharded.requires_grad
            and _stays(state)
        ):
            weights[node] = fsdp_param
    activations: set[fx.Node] = set()
    for node in graph.nodes:
        fsdp_param = next((weights[n] for n in node.all_input_nodes if n in weights), None)
        if node.target is ops.enter or not activations.isdisjoint(node.all_input_nodes):
            activations.add(node)
            if fsdp_param is not None and node.op != "output" and torch.is_grad_enabled():
                raise RuntimeError(
                    f"shardkit: the graph computes with {fsdp_param.places[0].name!r} outside "
                    "the call of its unit, where it is sharded. Call the module, or compile "
                    "without fullgraph=True"
                )
        elif fsdp_param is not None and getattr(_value_of(node), "ndim", 0) > 0:
            weights[node] = fsdp_param
