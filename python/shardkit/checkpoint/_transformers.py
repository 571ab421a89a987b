"""What is used of `transformers` beyond its public interface: its rules for converting keys."""

import contextlib
import copy
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from shardkit import _C


def _library(module: str = "") -> Any:
    return importlib.import_module(f"transformers.{module}".rstrip("."))


def check_is_pretrained(model: Any) -> None:
    if int(_library().__version__.partition(".")[0]) < 5:
        raise _C.Error(f"it needs transformers 5 or later, and found {_library().__version__}")
    if not isinstance(model, _library().PreTrainedModel):
        raise _C.Error(
            f"the model is a {type(model).__name__}; pass the transformers model inside it"
        )


@contextlib.contextmanager
def _with_own_classes(model: Any) -> Iterator[None]:
    """The library finds a model's rules by the name of its class, which sharding changes."""
    sharded = {module: type(module) for module in model.modules() if isinstance(module, FSDPModule)}
    try:
        for module, kind in sharded.items():
            own = next(base for base in kind.__mro__ if not issubclass(base, FSDPModule))
            object.__setattr__(module, "__class__", own)
        yield
    finally:
        for module, kind in sharded.items():
            object.__setattr__(module, "__class__", kind)


@dataclass
class Conversion:
    """Saved tensors that the library makes into others, of which `target` is the first."""

    model: Any
    converter: Any
    target: str
    keys: dict[str, list[str]] = field(default_factory=dict)  # By the pattern that they match.

    def stacks_rows(self) -> bool:
        """Whether each key gives one row of the one result, as an expert's weights do."""
        loading = _library("core_model_loading")
        first, *others = self.converter.operations
        return (
            type(first) is loading.MergeModulelist
            and first.dim == 0
            and all(type(other) is loading.Concatenate and other.dim > 0 for other in others)
            and len(self.converter.target_patterns) == 1
        )

    def run(
        self, read: Callable[[str], torch.Tensor], rows: slice = slice(None)
    ) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys[rows]:
                converter.add_tensor(self.target, key, pattern, functools.partial(read, key))
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: r[0] if isinstance(r, list) else r for name, r in results.items()}


@dataclass
class ConversionPlan:
    model: Any
    rules: list[Any]
    renamed: dict[str, str] = field(default_factory=dict)  # The model's names, by key.
    conversions: list[Conversion] = field(default_factory=list)
    converted: set[str] = field(default_factory=set)
    unexpected: list[str] = field(default_factory=list)

    def targets(self) -> set[str]:
        return self.converted.union(self.renamed.values())

    def worth_reporting(self, missing: list[str]) -> list[str]:
        """Without those that the model says may be absent. It thins out `unexpected` likewise."""
        keys = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(self.unexpected))
        self.model._adjust_missing_and_unexpected_keys(keys)
        self.unexpected = [key for key in self.unexpected if key in keys.unexpected_keys]
        return [name for name in missing if name in keys.missing_keys]

    def adopt(self, folder: str) -> None:
        """Leaves on the model what `from_pretrained` does, for generating and for saving."""
        self.model._weight_conversions = [rule for rule in self.rules if rule.was_used()]
        if self.model.can_generate() and os.path.isfile(f"{folder}/generation_config.json"):
            self.model.generation_config = _library().GenerationConfig.from_pretrained(folder)


def plan_conversions(
    model: Any, state: dict[str, Any], shapes: dict[str, list[int]]
) -> ConversionPlan:
    """Raises if a tensor would get another shape than its own."""
    loading = _library("core_model_loading")
    with _with_own_classes(model):
        rules = _library("conversion_mapping").get_model_conversion_mapping(model)
    plan = ConversionPlan(model, rules)
    renamings = [rule for rule in plan.rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in plan.rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    prefix = model.base_model_prefix

    conversions: dict[str, Conversion] = {}
    for key in sorted(shapes, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            plan.unexpected.append(key)
        elif pattern is None:
            plan.renamed[key] = name
        else:
            conversion = conversions.setdefault(
                name, Conversion(model, converter_of[pattern], name)
            )
            conversion.keys.setdefault(pattern, []).append(key)
    plan.conversions = list(conversions.values())

    found = {name: shapes[key] for key, name in plan.renamed.items()}
    for conversion in plan.conversions:
        results = conversion.run(lambda key: torch.empty(shapes[key], device="meta"))
        found |= {name: list(result.shape) for name, result in results.items()}
        plan.converted.update(results)
    for name, shape in found.items():
        if shape != (own := list(state[name].shape)):
            raise _C.Error(f'"{name}" is {shape} in the checkpoint but {own} in the model')
    return plan


def as_published(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Under the keys, and in the forms, that the model's checkpoints have."""
    with _with_own_classes(model):
        return dict(_library("core_model_loading").revert_weight_conversion(model, tensors))


def names_not_to_save(model: Any, is_tied: Callable[[str, str], bool]) -> set[str]:
    """Those that `from_pretrained` restores without them."""
    tied = {name for name, source in model.all_tied_weights_keys.items() if is_tied(name, source)}
    return tied.union(model._keys_to_ignore_on_save or ())


def save_configuration(model: Any, folder: str, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    with _with_own_classes(model):
        config.architectures = [type(model).__name__]
        if model.is_remote_code():
            _library("dynamic_module_utils").custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
