"""A run's numbered checkpoints."""

import multiprocessing
import operator
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import torch.distributed as dist

from shardkit import _C
from shardkit.checkpoint._dcp import is_url
from shardkit.checkpoint._objects import engine_state
from shardkit.checkpoint._ranks import fail_together, lock_of, mesh_for, warn


class Manager:
    """Keeps the checkpoints `root`/step-N, and clears away what interrupted saves left.

    Every rank must make it and call its methods in the same order, except for `steps`, `best_step`
    and `path`.

    Args:
        keep_last: How many of the latest steps are kept.
        keep_best: How many of the best steps by `metric` are kept as well.
        metric: A name among the metrics given to `save`.
        background: `save` returns once the state has been copied, as `async_save` does.
        catch_sigterm: While the manager lives, SIGTERM does not end the process, and
            `save_if_terminated` reports it. Give data loaders `Manager.worker_init_fn`.
        format: "dcp" for steps that PyTorch opens too.
        incremental: A step shares with the one before it the files of tensors that did not change.
        local: For `snapshot`: a folder on each host itself, in memory or on its disk.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        keep_last: int = 3,
        keep_best: int = 0,
        metric: str | None = None,
        higher_is_better: bool = False,
        background: bool = False,
        catch_sigterm: bool = False,
        process_group: dist.ProcessGroup | None = None,
        no_dist: bool = False,
        allow_pickle: bool = False,
        format: Literal["shardkit", "dcp"] = "shardkit",
        incremental: bool = False,
        local: str | os.PathLike[str] | None = None,
    ) -> None:
        self._mesh = mesh_for(process_group, no_dist)
        self._allow_pickle = allow_pickle
        with lock_of(self._mesh):
            self._native = _C.Manager(
                os.fsencode(root),
                self._mesh,
                keep_last,
                keep_best,
                metric or "",
                higher_is_better,
                background,
                catch_sigterm,
                warn,
                format,
                incremental,
                b"" if local is None else os.fsencode(local),
            )

    def resume(self, state: Any) -> int | None:
        """Loads the newest step whose every byte verifies, and warns of each newer one.

        Returns the step, or None if none was ever committed. It raises if all are damaged, or if
        one cannot be read for another reason. With `local`, the snapshots that have survived count
        too.
        """
        with engine_state(state, self._mesh, self._allow_pickle) as objects:
            return self._native.resume(objects)

    @property
    def resumed_from(self) -> str | None:
        """Where the last `resume` found its step: in that step's folder, or in `local`."""
        return os.fsdecode(self._native.resumed_from()) or None

    def snapshot(self, state: Any, step: int) -> None:
        """Copies this rank's state into `local`, and in the background to another host.

        If there is no room or that host is slow, the step has no snapshot, and there is a warning.
        """
        with engine_state(state, self._mesh, self._allow_pickle) as objects:
            self._native.snapshot(objects, operator.index(step))

    def clear_snapshots(self) -> None:
        """Deletes the snapshots, for a run that has ended well."""
        with lock_of(self._mesh):
            self._native.clear_snapshots()

    def save(
        self, state: Any, step: int, metrics: Mapping[str, SupportsFloat] | None = None
    ) -> None:
        """Saves a step, and then deletes the earlier ones that are no longer kept.

        Later steps in the folder are abandoned: they stay there, but are no longer part of the run.
        """
        with engine_state(state, self._mesh, self._allow_pickle) as objects:
            with fail_together(self._mesh, "save"):
                step = operator.index(step)
                numbers = {name: float(value) for name, value in (metrics or {}).items()}
            self._native.save(objects, step, numbers)

    def save_if_terminated(self, state: Any, step: int) -> bool:
        """Call it after every step. If SIGTERM has reached any rank, all save this step, wait
        until it is durable and return True; the caller should then exit."""
        with engine_state(state, self._mesh, self._allow_pickle) as objects:
            return self._native.save_if_terminated(objects, step)

    @staticmethod
    def worker_init_fn(worker_id: int) -> None:
        """For a `DataLoader`. Launchers send SIGTERM to its workers too, and their death would stop
        the rank before it has saved. With this, only the rank itself can terminate them."""
        rank = multiprocessing.parent_process()
        if rank is None or rank.pid is None:
            raise _C.Error("worker_init_fn is for a data loader's workers; pass it to DataLoader")
        _C.heed_sigterm_only_from(rank.pid)

    def wait(self) -> None:
        """Waits for a background save, and raises if it failed; and a while for a snapshot."""
        with lock_of(self._mesh):
            self._native.wait()

    def steps(self) -> list[int]:
        """The run's steps, oldest first."""
        return self._native.steps()

    def best_step(self) -> int | None:
        """The run's step with the best `metric`, if any has it."""
        return self._native.best_step()

    def path(self, step: int) -> Any:
        """A step's folder, whether or not it exists: a `Path`, or for a URL a string."""
        path = os.fsdecode(self._native.path(step))
        return path if is_url(path) else Path(path)
