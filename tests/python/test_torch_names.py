"""Every public name, argument and method of the installed PyTorch is served, or refused by name."""

import importlib
import inspect
import pkgutil
from types import ModuleType

import pytest
import torch.distributed.checkpoint
import torch.distributed.fsdp
from ranks import on_default
from twins import Twins

from shardkit.fsdp import FSDPModule

PACKAGES = (torch.distributed.checkpoint, torch.distributed.fsdp)
MODULES = [
    name
    for package in PACKAGES
    for name in (
        package.__name__,
        *(m.name for m in pkgutil.iter_modules(package.__path__, package.__name__ + ".")),
    )
    if "._" not in name
]
# They take code that would run inside FSDP's own collectives, or give out its streams.
REFUSED = {
    "get_all_gather_copy_in_stream": (),
    "set_custom_all_reduce": (None,),
    "set_reduce_scatter_input_fn": (print,),
}
# They tune FSDP2's own buffers, streams and communicators.
WITHOUT_EFFECT = {
    "set_allocate_memory_from_process_group_for_comm": (True,),
    "set_keep_unsharded_storage": (True,),
    "set_reduce_scatter_max_input_buffers": (2,),
    "set_separate_reduce_scatter_group": (),
    "set_symm_mem_for_comm": (),
    "set_unshard_in_current_stream": (True,),
}


def lacking_arguments(theirs, ours):
    kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    wanted, taken = (inspect.signature(function).parameters for function in (theirs, ours))
    return [name for name, p in wanted.items() if p.kind not in kinds and name not in taken]


def gaps(name, theirs, ours):
    if ours is None:
        yield name
    elif ours is not theirs and inspect.isclass(theirs):
        for member in vars(theirs):
            is_public = not member.startswith("_") or (
                member == "__init__" and member in vars(ours)
            )
            if is_public and member not in REFUSED:
                yield from gaps(
                    f"{name}.{member}", getattr(theirs, member), getattr(ours, member, None)
                )
    elif ours is not theirs and inspect.isfunction(theirs):
        yield from (f"{name}({argument})" for argument in lacking_arguments(theirs, ours))


@pytest.mark.parametrize("module", MODULES)
def test_replacing_torch_distributed_by_shardkit_in_an_import(module):
    theirs = importlib.import_module(module)
    ours = importlib.import_module(module.replace("torch.distributed", "shardkit"))
    names = getattr(theirs, "__all__", None) or [
        name
        for name, value in vars(theirs).items()
        if name[0] != "_" and not isinstance(value, ModuleType)
    ]
    assert not [gap for n in names for gap in gaps(n, getattr(theirs, n), getattr(ours, n, None))]


@on_default(2)
def test_each_method_of_a_unit_is_served_or_refused_by_name():
    twins = Twins()
    for name in filter(lambda name: name[0] != "_", vars(torch.distributed.fsdp.FSDPModule)):
        method = getattr(twins.sharded, name)
        if name in REFUSED:
            with pytest.raises(NotImplementedError, match=name):
                method(*REFUSED[name])
        elif name in WITHOUT_EFFECT:
            method(*WITHOUT_EFFECT[name])
        else:
            assert getattr(FSDPModule, name).__code__.co_name == name, f"{name} is not served"
    twins.train()
