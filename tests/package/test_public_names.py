"""A program that uses what public_names.txt lists must keep working. Only add to it.

After adding a name or an argument: python tests/package/test_public_names.py
"""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import shardkit

LISTED = Path(__file__).with_name("public_names.txt")


def signature(function):
    try:
        found = inspect.signature(function)
    except ValueError:  # It is pybind11's.
        return ""
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    # An object's repr changes with torch's version.
    return re.sub(r"=(\w+)\([^()]*\)", r"=\1()", text)


def describe(name, value):
    if not getattr(value, "__module__", "").startswith("shardkit"):
        yield name
    elif not inspect.isclass(value):
        yield name + signature(value)
    else:
        yield name
        for cls in value.__mro__:
            for member, found in vars(cls).items() if cls.__module__.startswith("shardkit") else ():
                if member == "__init__" or not member.startswith("_"):
                    function = getattr(found, "__func__", found)
                    arguments = signature(function) if inspect.isfunction(function) else ""
                    yield f"{name}.{member}{arguments}"


def public_names():
    modules = [m.name for m in pkgutil.walk_packages(shardkit.__path__, "shardkit.")]
    modules += ["shardkit.checkpoint.stateful", "shardkit.fsdp.wrap"]  # They are PyTorch's own.
    lines = set()
    for path in ["shardkit", *(m for m in modules if "._" not in m)]:
        module = importlib.import_module(path)
        for name in module.__all__:
            lines.update(describe(f"{path}.{name}", getattr(module, name)))
    return sorted(lines)


def test_the_public_names_and_signatures_are_the_listed_ones():
    assert public_names() == LISTED.read_text().splitlines()


if __name__ == "__main__":
    LISTED.write_text("\n".join(public_names()) + "\n")
