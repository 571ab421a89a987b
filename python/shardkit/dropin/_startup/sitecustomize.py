"""Python runs this when it starts as the child of a process that has installed the drop-in.

It installs it there too, once the child has imported torch; a child that never does pays nothing.
"""

import importlib
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AfterTorch:
    """A finder that finds nothing itself. shardkit imports torch, and must then be whole first."""

    is_looking = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in ("torch", "shardkit") or self.is_looking:
            return None
        self.is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_looking = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_install(module: ModuleType) -> None:
            sys.meta_path.remove(self)
            execute(module)
            importlib.import_module("shardkit.dropin").install()

        spec.loader.exec_module = execute_and_install  # type: ignore[method-assign]
        return spec


if os.environ.get("SHARDKIT_DROPIN") == sys.prefix:
    sys.meta_path.insert(0, _AfterTorch())

# This file hides any other of its name, such as the system's.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
if importlib.util.find_spec(__name__) is None:
    sys.modules[__name__] = _this
else:
    importlib.import_module(__name__)
