"""Completes a module of ours with the names of the PyTorch module that it stands in for."""

import importlib
import pkgutil
import sys
from types import ModuleType
from typing import Any


def public_names(ours: dict[str, Any], theirs: ModuleType) -> list[str]:
    """Adds them to a module's globals, unless it has its own, and returns them for `__all__`."""
    names: list[str] = getattr(theirs, "__all__", None) or [
        name
        for name, value in vars(theirs).items()
        if not name.startswith("_") and not isinstance(value, ModuleType)
    ]
    for name in names:
        ours.setdefault(name, getattr(theirs, name))
    return list(names)


def share_submodules(package: str, theirs: ModuleType) -> None:
    own = {found.name for found in pkgutil.iter_modules(sys.modules[package].__path__)}
    for _, name, _ in pkgutil.iter_modules(theirs.__path__):
        if not name.startswith("_") and name not in own:
            module = importlib.import_module(f"{theirs.__name__}.{name}")
            sys.modules[f"{package}.{name}"] = module
            setattr(sys.modules[package], name, module)
