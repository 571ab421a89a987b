"""Snapshots on the hosts. Ranks with different folders count as different hosts."""

import contextlib
import resource
import shutil
import stat
import warnings

import pytest
import torch
import torch.distributed as dist
from ranks import on_default, pool
from saved_states import adamw, assert_go_on_alike, assert_same, train, weights

import shardkit
from shardkit.checkpoint import Manager, load, read


def new_run(seed, how="shardkit"):
    return dict(zip(("model", "optimizer"), adamw(how, seed), strict=True))


def manager_on(hosts, folder, **options):
    """`hosts` has a letter for each rank."""
    return Manager(folder / "run", local=folder / hosts[dist.get_rank()], **options)


@contextlib.contextmanager
def told():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: "\n".join(str(warning.message) for warning in caught)


def go_on(hosts, folder, last, saves=(), back_to=None, resume=True):
    run, manager = new_run(0), manager_on(hosts, folder, background=True)
    first = (manager.resume(run) or 0) if resume else 0
    if back_to is not None:
        load(run, checkpoint_id=manager.path(first := back_to))
    for step in range(first + 1, last + 1):
        train(*run.values(), [step])
        manager.snapshot(run, step)
        if step in saves:
            manager.save(run, step)
    manager.wait()


def resume(hosts, folder):
    """Checks the state against one process's, and gives the step, its place and the warnings."""
    run, manager = new_run(1), manager_on(hosts, folder)
    with told() as text:
        step = manager.resume(run)
    if step is not None:
        plain = new_run(0, "plain")
        train(*plain.values(), range(1, step + 1))
        assert_go_on_alike([*plain.values()], [*run.values()], tolerance=1e-5)
    place = manager.resumed_from and manager.resumed_from.removeprefix(f"{folder}/")
    return step, place, text()


def on(hosts, function, folder, *arguments, **options):
    return pool(len(hosts)).run(function, hosts, folder, *arguments, **options)[0]


def slots(folder, pattern="*-[01]"):
    return sorted(folder.glob(f"shardkit-*/{pattern}"))


@pytest.mark.parametrize("again", ["abc", "cab", "axc", "bc", "a" * 2 + "b" * 2, "xcyb"])
def test_hosts_come_back_in_any_order_and_number(tmp_path, again):
    on("abc", go_on, tmp_path, 5, saves=[2])
    assert on(again, resume, tmp_path)[:2] == (5, again[0])
    # Every part has two copies again, so any of them may go next.
    survivors = "".join(dict.fromkeys(again))[1:]
    assert on(survivors * (2 if len(survivors) == 1 else 1), resume, tmp_path)[0] == 5


def test_space_stays_at_two_generations_and_is_private(tmp_path):
    on("aabb", go_on, tmp_path, 4)
    assert len(slots(tmp_path / "a")) == 2 * 4
    on("ab", go_on, tmp_path, 8)
    assert [path.name for path in slots(tmp_path / "a")] == [
        "copy-0-0",
        "copy-0-1",
        "own-0-0",
        "own-0-1",
    ]
    for path in (*slots(tmp_path / "a"), *(tmp_path / "a").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    assert on("ba", resume, tmp_path)[0] == 8


def test_what_the_copies_do_not_cover_gives_an_older_step(tmp_path):
    on("abc", go_on, tmp_path, 5, saves=[2])
    step, place, warning = on("xyc", resume, tmp_path)
    assert (step, place) == (2, "run/step-2")
    assert "snapshot of step 5: no host has the part of rank 0" in warning


def test_a_flipped_bit_costs_that_copy_and_two_cost_the_step(tmp_path):
    on("ab", go_on, tmp_path, 3)
    own, copy = slots(tmp_path / "a", "own-0-0") + slots(tmp_path / "b", "copy-0-0")
    shutil.copytree(tmp_path, whole := tmp_path.with_name(tmp_path.name + "-whole"), symlinks=True)
    size = own.stat().st_size
    for offsets, step in [((at,), 3) for at in (3, 4100, size - 2000, size - 9)] + [
        ((4100, 7000), 2)
    ]:
        shutil.rmtree(tmp_path)
        shutil.copytree(whole, tmp_path, symlinks=True)
        for path, offset in zip((own, copy), offsets, strict=False):
            content = bytearray(path.read_bytes())
            content[min(offset, len(content) - 9)] ^= 1
            path.write_bytes(content)
        assert on("ab", resume, tmp_path)[0] == step


def test_a_newer_step_in_the_root_wins(tmp_path):
    on("ab", go_on, tmp_path, 3)
    on("xy", go_on, tmp_path, 6, saves=[6])
    assert on("ab", resume, tmp_path)[:2] == (6, "run/step-6")


def save_without_local(_hosts, folder):
    run, manager = new_run(0), Manager(folder / "run")
    step = manager.resume(run) + 1
    train(*run.values(), [step])
    manager.save(run, step)


@pytest.mark.parametrize(
    ("change", "step"),
    [
        (lambda folder: shutil.rmtree(folder / "run"), None),
        (lambda folder: shutil.rmtree(folder / "run/step-4"), 2),
        (lambda folder: on("xy", go_on, folder, 3, back_to=2, resume=False), 2),
        (lambda folder: on("ab", go_on, folder, 3, back_to=2), 3),
        (lambda folder: on("ab", go_on, folder, 1, resume=False), 1),
        (lambda folder: on("ab", save_without_local, folder), 5),
    ],
    ids=["new run", "step deleted", "back elsewhere", "back here", "from nothing", "no local"],
)
def test_leftovers_of_another_history_are_never_taken(tmp_path, change, step):
    on("ab", go_on, tmp_path, 7, saves=[2, 4])
    change(tmp_path)
    assert on("ab", resume, tmp_path)[0] == step


def fill_up(hosts, folder):
    run, manager = new_run(0), manager_on(hosts, folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with told() as text:
        for step in range(1, 6):
            manager.wait()
            if step == 3 and dist.get_rank() == 1:
                run["ballast"] = torch.ones(100_000)
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            train(run["model"], run["optimizer"], [step])
            manager.snapshot(run, step)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return text()


def test_a_full_folder_costs_only_the_snapshot(tmp_path):
    first, second = on("ab", fill_up, tmp_path).splitlines()
    assert "step 3 has none: rank 1: cannot make room" in first and "2 in a row" in second
    assert on("ab", resume, tmp_path)[0] == 2


def use_a_file_as_the_folder(hosts, folder):
    with told() as text:
        go_on(hosts, folder, 2, saves=[2])
    return text()


def test_a_folder_that_cannot_be_used_does_not_stop_the_job(tmp_path):
    (tmp_path / "b").touch()
    assert "is a file" in on("ab", use_a_file_as_the_folder, tmp_path)
    assert on("ab", resume, tmp_path)[:2] == (2, "run/step-2")


def block_the_neighbours_slot(hosts, folder):
    run, manager = new_run(0), manager_on(hosts, folder)
    if dist.get_rank() == 1:
        next((folder / "b").iterdir()).joinpath("copy-0-0").mkdir()
    with told() as text:
        train(*run.values(), [1])
        manager.snapshot(run, 1)
        manager.wait()
    return text()


def test_a_neighbour_that_refuses_its_copy_gives_a_warning(tmp_path):
    assert "rank 1 did not take its copy" in on("ab", block_the_neighbours_slot, tmp_path)


@on_default(2)
def test_a_save_writes_from_the_snapshot_what_that_has(tmp_path):
    run, manager = new_run(0), manager_on("ab", tmp_path, background=True)
    marks = {"same": torch.zeros(3), "changed": torch.zeros(3)}
    for step in (1, 2, 3):
        train(*run.values(), [step])
        manager.snapshot(run | marks, step)
        if step == 1:
            expected = weights(run["model"])
            marks["same"].data.add_(1)  # Unseen, which shows where the bytes come from.
            marks["changed"].add_(1)
            manager.save(run | marks | {"new": torch.ones(3)}, step)
    manager.wait()
    assert [read(manager.path(1), key)[key].sum() for key in (*marks, "new")] == [0, 3, 3]
    load(fresh := new_run(1), checkpoint_id=manager.path(1))
    assert_same(weights(fresh["model"]), expected)

    assert manager_on("ba", tmp_path).resume(fresh) == 3
    assert_same(weights(fresh["model"]), weights(run["model"]))
    manager.clear_snapshots()
    assert not list(tmp_path.glob("[ab]/*"))


def alone(folder):
    return Manager(folder / "run", local=folder / "local", background=True, no_dist=True)


def filled(value, size=3):
    return {"w": torch.full((size,), value)}


def resumed_alone(folder):
    state = filled(0)
    return alone(folder).resume(state), state["w"][0]


def test_a_save_stands_before_the_snapshot_of_its_step_and_takes_it_along(tmp_path):
    manager = alone(tmp_path)
    manager.save(filled(1), 10)
    manager.snapshot(filled(2), 20)
    manager.save(filled(3), 20)
    manager.wait()
    assert resumed_alone(tmp_path) == (20, 3)
    shutil.rmtree(manager.path(20))
    with pytest.warns(UserWarning, match="step 20 has been taken out"):
        assert resumed_alone(tmp_path) == (10, 1)


def test_another_job_does_not_write_into_a_snapshot_that_is_being_saved(tmp_path):
    first, second, state = alone(tmp_path), alone(tmp_path), filled(1, 100_000)
    for manager, own in ((first, state), (second, filled(2))):
        manager.snapshot(own, 5)
        manager.wait()
    first.save(state, 5)
    first.snapshot(filled(3), 6)
    first.wait()
    assert_same(read(first.path(5)), state)
    assert resumed_alone(tmp_path) == (6, 3)


def test_a_first_snapshot_that_fails_abandons_nothing(tmp_path):
    alone(tmp_path).save(filled(1), 10)
    with pytest.raises(shardkit.Error, match="meta device"):
        alone(tmp_path).snapshot({"w": torch.ones(3, device="meta")}, 1)
    assert resumed_alone(tmp_path) == (10, 1)


def resume_only_the_model(hosts, folder):
    return manager_on(hosts, folder).resume({"model": new_run(1)["model"]})


def test_a_resume_of_a_part_leaves_the_whole_with_two_copies(tmp_path):
    on("ab", go_on, tmp_path, 3)
    assert on("ax", resume_only_the_model, tmp_path) == 3
    assert on("xy", resume, tmp_path)[0] == 3


def test_a_snapshot_needs_local(tmp_path):
    with pytest.raises(shardkit.Error, match="made without local"):
        Manager(tmp_path, no_dist=True).snapshot({}, 1)
