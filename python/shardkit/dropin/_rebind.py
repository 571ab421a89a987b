"""Puts one object in another's place, wherever the process has bound it."""

import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, FunctionType
from typing import Any

from shardkit import _C

Change = Callable[[], object]


def _is_ours(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] == "shardkit"


def _too_late(original: Any, holder: str) -> _C.Error:
    return _C.Error(
        f"dropin.install() comes too late: {holder} holds PyTorch's {original.__name__}, and that "
        "cannot be changed. Call install() before importing it, or run the program with "
        "python -m shardkit.dropin"
    )


def _owners_of(value: object, kind: type) -> list[Any]:
    return [owner for owner in gc.get_referrers(value) if isinstance(owner, kind)]


class _Rebinding:
    def __init__(self, pairs: list[tuple[object, object]]) -> None:
        self._new = {id(old): new for old, new in pairs}

    def _swapped(self, value: Any) -> Any:
        return self._new.get(id(value), value)

    def _of_namespace(self, namespace: dict[Any, Any]) -> Iterator[Change]:
        # A class caches its attributes, so those are set through it.
        classes = _owners_of(namespace, type) if "__module__" in namespace else []
        assign = partial(setattr, classes[0]) if classes else namespace.__setitem__
        for key, value in list(namespace.items()):
            if id(value) in self._new and key != "__wrapped__":
                yield partial(assign, key, self._swapped(value))

    def changes_to(self, holder: Any) -> Iterator[Change]:
        """For something that refers to a function. It raises if that cannot be changed."""
        if isinstance(holder, dict):
            yield from () if _is_ours(holder) else self._of_namespace(holder)
        elif isinstance(holder, CellType):
            yield partial(setattr, holder, "cell_contents", self._swapped(holder.cell_contents))
        elif isinstance(holder, list):
            yield partial(holder.__setitem__, slice(None), list(map(self._swapped, holder)))
        elif isinstance(holder, partial):
            state = self._swapped(holder.func), holder.args, holder.keywords, vars(holder)
            yield partial(holder.__setstate__, state)  # type: ignore[attr-defined]
        elif isinstance(holder, tuple) and (
            functions := [f for f in _owners_of(holder, FunctionType) if f.__defaults__ is holder]
        ):
            for function in functions:
                yield partial(setattr, function, "__defaults__", tuple(map(self._swapped, holder)))
        elif changes := list(self._of_namespace(getattr(holder, "__dict__", {}))):
            yield from changes
        else:
            held = next(value for value in gc.get_referents(holder) if id(value) in self._new)
            raise _too_late(held, f"a {type(holder).__name__}")

    def check_callers(self) -> None:
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_locals is not frame.f_globals and not _is_ours(frame.f_globals):
                for name, value in frame.f_locals.items():
                    if id(value) in self._new:
                        raise _too_late(value, f"the variable {name} of {frame.f_code.co_name}()")
            frame = frame.f_back


def rebind(pairs: list[tuple[object, object]]) -> None:
    """For each pair of an old and a new object. shardkit's own modules keep the old ones.

    A class is replaced only among modules' names, since its own parts refer to it too.
    """
    gc.collect()  # What only garbage holds does not count.
    rebinding = _Rebinding(pairs)
    rebinding.check_callers()
    functions = tuple(old for old, _ in pairs if not isinstance(old, type))
    # Modules are listed too, since the collector does not show what `gc.freeze` has frozen.
    namespaces = [vars(m) for m in list(sys.modules.values()) if type(m) is type(sys)]
    holders = {id(holder): holder for holder in (*namespaces, *gc.get_referrers(*functions))}
    for own in (functions, *pairs):
        holders.pop(id(own), None)
    for change in [
        change for holder in holders.values() for change in rebinding.changes_to(holder)
    ]:
        change()
