"""Refuses a torch that the extension was not built for, before loading it can crash."""

import contextlib
import json
import shlex
import sys
from importlib import metadata
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent


def _source() -> str:
    """What pip installed the package from, unless that was a wheel."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("shardkit").read_text("direct_url.json") or "{}")
        url: str = origin.get("url", ".whl")
        if "vcs_info" in origin:
            return f"git+{url}@{origin['vcs_info']['commit_id']}"
        if not url.endswith(".whl"):
            return url
    return "PATH_OF_SHARDKIT_SOURCE"


def _rebuild_command() -> str:
    checkout = _PACKAGE.parents[1]
    if (checkout / "scripts/build.sh").exists():
        return shlex.join(["make", "-C", str(checkout), "build"])
    options = ["--no-build-isolation", "--no-cache-dir", "--no-deps", "--force-reinstall"]
    return shlex.join([sys.executable, "-m", "pip", "install", *options, _source()])


def check_build() -> None:
    stamp = _PACKAGE / "_built_for.txt"
    if not stamp.exists():
        raise ImportError(f"shardkit's extension has not been built; run: {_rebuild_command()}")
    if (built_for := stamp.read_text().strip()) != str(torch.__version__):
        raise ImportError(
            f"shardkit was built for torch {built_for}, but this is torch {torch.__version__}; "
            f"build it again with: {_rebuild_command()}"
        )
