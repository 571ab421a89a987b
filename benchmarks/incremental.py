"""Times a manager's saves of `large`, of which one tensor in 128 changes, with and without
`incremental`. Both keep two steps, so each save also reads one back and deletes one.
"""

import itertools
import os
from pathlib import Path

from checkpoint import make_state, on_ranks, race, say

from shardkit.checkpoint import Manager


def time_saves(root: Path) -> None:
    state = make_state("large")
    managers = {
        name: Manager(root / name, keep_last=2, incremental=name == "incremental")
        for name in ("full", "incremental")
    }
    steps = itertools.count()

    def save(manager: Manager):
        state["layers.0.weight"].add_(1)
        manager.save(state, next(steps))
        return os.sync

    for manager in 2 * list(managers.values()):
        save(manager)
    times = race({name: lambda m=manager: save(m) for name, manager in managers.items()}, 5)
    written = {}
    for name, manager in managers.items():
        files = [path.stat() for path in manager.path(manager.steps()[-1]).iterdir()]
        written[name] = sum(file.st_size for file in files if file.st_nlink == 1)
        say(f"{name}: {times[name]:.0f} ms, {written[name] / 1e6:.1f} MB written")
    say(f"{written['incremental'] / written['full']:.1%} of the bytes (target: 3%)")
    say(f"{times['incremental'] / times['full']:.2f} of the time (target: a half)")


if __name__ == "__main__":
    on_ranks(time_saves)
