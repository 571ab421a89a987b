import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import Ranks, on_default, on_ranks, pool
from saved_states import assert_same, mesh_of
from torch.distributed.tensor import Shard, distribute_tensor

import shardkit
from shardkit.checkpoint import Manager, async_save, read, save


def sharded(value, size=100_001):
    values = torch.full((size,), float(value))
    return distribute_tensor(values, mesh_of(), [Shard(0)], src_data_rank=None)


@on_ranks(3)
def test_the_values_at_the_call_are_saved_beside_the_users_collectives(tmp_path):
    state = {"x": sharded(0), "history": []}
    for step in range(3):
        state["x"].fill_(step)
        future = async_save(state, checkpoint_id=tmp_path)
        state["x"].fill_(-1)
        state["history"].append(step)
        for _ in range(20):
            total = torch.ones(1)
            dist.all_reduce(total)
            assert total == 3
        future.result()
        expected = {"x": torch.full((100_001,), float(step)), "history": list(range(step))}
        assert_same(read(tmp_path), expected)


def test_staging_memory_is_reused(tmp_path):
    state = {"x": torch.ones(10_000_000)}
    async_save(state, checkpoint_id=tmp_path).result()
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    async_save(state, checkpoint_id=tmp_path).result()
    pages = state["x"].nbytes // resource.getpagesize()
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < pages / 10


@on_default(2)
def test_a_failure_reaches_the_caller_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(shardkit.Error, match="is a file"):
        async_save({"a": 1}, checkpoint_id=tmp_path / "file").result()
    async_save({"a": 1}, checkpoint_id=tmp_path / "file")
    with pytest.raises(shardkit.Error, match=r"background save .* is a file"):
        save({"a": 2}, checkpoint_id=tmp_path / "folder")
    assert read(tmp_path / "folder") == {"a": 2}
    save({"a": 3}, checkpoint_id=tmp_path / "folder")


def test_saves_finish_before_exit_and_an_unheard_failure_fails_the_process(tmp_path):
    (tmp_path / "file").touch()
    program = (
        "import torch; from shardkit.checkpoint import async_save;"
        "async_save({'x': torch.ones(1000)}, checkpoint_id='good');"
        "async_save({'x': 1}, checkpoint_id='file')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert 'the background save to "file" failed' in done.stderr
    assert read(tmp_path / "good")["x"].sum() == 1000


@pytest.mark.parametrize("background", [False, True])
@on_ranks(3)
def test_the_manager_keeps_resumes_and_stops_together(background, tmp_path):
    manager = Manager(
        tmp_path, keep_last=2, keep_best=1, metric="loss", background=background, catch_sigterm=True
    )
    state = {"x": sharded(0)}
    assert manager.resume(state) is None
    for step in range(1, 9):
        state["x"].fill_(step)
        if step < 5:
            manager.save(state, step, {"loss": torch.tensor(abs(step - 2.0))})
        if (step, dist.get_rank()) == (6, 1):
            os.kill(os.getpid(), signal.SIGTERM)
        if manager.save_if_terminated(state, step):
            break
    assert (manager.steps(), manager.best_step()) == ([2, 4, 6], 2)

    def damage(step):
        dist.barrier()
        if dist.get_rank() == 0:
            max((tmp_path / f"step-{step}").glob("*.safetensors")).unlink()
        dist.barrier()

    damage(6)
    with pytest.warns(UserWarning, match="passed over step 6"):
        assert manager.resume(state) == 4
    assert_same(state["x"], sharded(4))
    damage(4)
    damage(2)
    with pytest.raises(shardkit.Error, match=r"no step .* is intact"):
        manager.resume(state)


class WorkersPid(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(os.getpid, None)


@on_default(1)
def test_a_loaders_workers_outlive_the_launchers_sigterm(tmp_path):
    manager = Manager(tmp_path, catch_sigterm=True)
    loader = torch.utils.data.DataLoader(
        WorkersPid(),
        num_workers=1,
        multiprocessing_context="fork",
        worker_init_fn=Manager.worker_init_fn,
    )
    batches = iter(loader)
    pid = next(batches).item()
    subprocess.run(["sh", "-c", f"kill -TERM {pid} {os.getpid()}"], check=True)
    assert [next(batches).item() for _ in range(5)] == [pid] * 5
    assert manager.save_if_terminated({"x": 1}, 1)
    (worker,) = (child for child in multiprocessing.active_children() if child.pid == pid)
    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


@on_default(2)
def test_a_reader_waits_for_the_background_save(tmp_path):
    for step in range(3):
        async_save({"x": sharded(step, 2_000_000), "step": step}, checkpoint_id=tmp_path)
        assert read(tmp_path, "step") == {"step": step}


def test_a_step_that_links_to_another_run_is_not_replaced(tmp_path):
    save({"x": 1}, checkpoint_id=tmp_path / "other")
    manager = Manager(tmp_path)
    manager.path(1).symlink_to(tmp_path / "other")
    with pytest.raises(shardkit.Error, match="symbolic link"):
        manager.save({"x": 2}, 1)
    assert read(tmp_path / "other") == {"x": 1}


def test_an_unheard_failure_does_not_cost_the_save_on_sigterm(tmp_path):
    manager = Manager(tmp_path, background=True, catch_sigterm=True)
    manager.path(1).touch()
    manager.save({"x": 1}, 1)
    signal.raise_signal(signal.SIGTERM)
    with pytest.warns(UserWarning, match=r"step-1.* is a file"):
        assert manager.save_if_terminated({"x": 2}, 2)
    assert read(manager.path(2)) == {"x": 2}


def test_a_step_whose_background_save_failed_is_saved_again_on_sigterm(tmp_path):
    manager = Manager(tmp_path, background=True, catch_sigterm=True)
    manager.path(1).touch()
    manager.save({"x": 1}, 1)
    with pytest.raises(shardkit.Error, match="is a file"):
        manager.wait()
    manager.path(1).unlink()
    signal.raise_signal(signal.SIGTERM)
    assert manager.save_if_terminated({"x": 1}, 1)
    assert read(manager.path(1)) == {"x": 1}


@on_default(2)
def test_the_manager_carries_on_a_run_that_dcp_began(tmp_path):
    dcp.save({"x": sharded(5)}, checkpoint_id=tmp_path / "step-5")
    manager, state = Manager(tmp_path, keep_last=1), {"x": sharded(0)}
    assert manager.resume(state) == 5
    assert_same(state["x"], sharded(5))
    manager.save({"x": sharded(6)}, 6)
    assert manager.resume(state) == 6
    assert_same(read(tmp_path / "step-5")["x"], sharded(5))


def save_steps(path, job):
    for step in range(1, 16):
        manager = Manager(path, keep_last=2)
        manager.save({"x": sharded(job + step), "value": job + step}, step)


def test_two_jobs_that_share_a_folder_leave_whole_steps(tmp_path):
    jobs = {100: pool(2), 200: pool(3)}
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda job: jobs[job].run(save_steps, tmp_path, job), jobs))
    manager = Manager(tmp_path)
    assert manager.steps() == [14, 15]
    for step in manager.steps():
        found = read(manager.path(step))
        assert found["value"] in (100 + step, 200 + step)
        assert_same(found["x"], torch.full((100_001,), float(found["value"])))
        files = list(manager.path(step).iterdir())
        assert len(files) == 1 + len(jobs[found["value"] - step].processes)


def overwrite_for_ever(path):
    def overwrite():
        for step in range(1, 10**9):
            state["x"].to_local().fill_(step)
            save({**state, "step": step}, checkpoint_id=path)

    state = {"x": sharded(0)}
    save({**state, "step": 0}, checkpoint_id=path)
    threading.Thread(target=overwrite, daemon=True).start()


@pytest.mark.parametrize("seed", range(6))
def test_ranks_killed_during_an_overwrite_leave_a_whole_checkpoint(seed, tmp_path):
    draw, ranks = random.Random(seed), Ranks(2)
    ranks.run(overwrite_for_ever, tmp_path)
    time.sleep(draw.uniform(0, 0.1))
    ranks.processes[seed % 2].kill()
    time.sleep(draw.uniform(0, 0.02))
    ranks.close()
    found = read(tmp_path)
    assert_same(found["x"], torch.full((100_001,), float(found["step"])))
    save({"x": 1}, checkpoint_id=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["manifest.json"]
