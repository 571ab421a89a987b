"""Runs a script or a module as `python` would, after `install()`."""

import os
import runpy
import sys

from shardkit.dropin import install

_USAGE = "usage: python -m shardkit.dropin SCRIPT [ARGUMENT...] | -m MODULE [ARGUMENT...]"


def main(arguments: list[str]) -> None:
    # torch.distributed.launch puts this before the program's name.
    local_rank = (
        [arguments.pop(0)] if arguments and arguments[0].startswith("--local-rank=") else []
    )
    is_module = arguments[:1] == ["-m"]
    program, *rest = arguments[is_module:] or ["-"]
    if program in ("-h", "--help"):
        return print(_USAGE)
    if program.startswith("-"):
        sys.exit(_USAGE)
    if not is_module and not os.path.exists(program):
        sys.exit(f"shardkit.dropin: there is no script {program!r}\n{_USAGE}")
    install()
    sys.argv = [program, *local_rank, *rest]
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(os.path.abspath(program), run_name="__main__")
    return None


if __name__ == "__main__":
    main(sys.argv[1:])
