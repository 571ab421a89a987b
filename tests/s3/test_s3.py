"""What holds for a folder holds for a prefix in a real server. s3fs is the independent client."""

import os
import pty
import time
import warnings

import fsspec
import minio
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from saved_states import adamw, assert_go_on_alike, assert_same, mesh_of, train
from torch.distributed.tensor import Shard, distribute_tensor

from shardkit import checkpoint


def bucket():
    endpoint = minio.environment()["AWS_ENDPOINT_URL"]
    options = {"key": minio.KEY, "secret": minio.SECRET, "endpoint_url": endpoint}
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


def names_in(url):
    return sorted(path.removeprefix(url.removeprefix("s3://") + "/") for path in bucket().find(url))


def rows(seed, *shape):
    full = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return distribute_tensor(full, mesh_of(), [Shard(0)], src_data_rank=None)


def large_state(seed):
    """Each of two ranks uploads it in several parts."""
    return {"seed": seed, "w": rows(seed, 2501, 2000), "b": rows(seed + 1, 7)}


def save_large(url, seed):
    checkpoint.save(large_state(seed), checkpoint_id=url)


def load_large(url):
    checkpoint.load(state := large_state(-1), checkpoint_id=url)
    assert_same(state, large_state(state["seed"]))
    return state["seed"]


def save_run(url, background, **options):
    model, optimizer = adamw("shardkit", 0)
    train(model, optimizer, range(2))
    save = checkpoint.async_save if background else checkpoint.save
    result = save({"model": model, "optimizer": optimizer}, checkpoint_id=url, **options)
    metadata = result.result() if background else result
    assert "model.first.weight" in metadata.state_dict_metadata


def resume_run(url):
    plain, fresh = adamw("plain", 0), adamw("shardkit", 1)
    train(*plain, range(2))
    checkpoint.load(dict(zip(("model", "optimizer"), fresh, strict=True)), checkpoint_id=url)
    assert_go_on_alike(plain, fresh, tolerance=1e-5)


@pytest.mark.parametrize("background", [False, True])
def test_a_run_resumes_on_other_ranks(run, tool, url, background):
    url += "/ü &+%20=?#<x>"
    for _ in range(2):
        run(2, save_run, url, background)
    run(3, resume_run, url)
    assert len(run(2, names_in, url)[0]) == 3
    assert "all checksums match" in tool("verify", url + "/")


def test_a_resharded_load_fetches_each_byte_once(run, proxy, url):
    run(2, save_large, url, 1)
    proxy.reset()
    assert run(3, load_large, url) == [1] * 3
    assert proxy.bytes_served < 1.02 * 2501 * 2000 * 4


def many_tensors(url, call):
    state = {f"layer{i}": torch.full((64, 64), float(i)) for i in range(2500)}
    if dist.get_rank() == 0:
        getattr(checkpoint, call)(state, checkpoint_id=url, no_dist=True)


def test_many_tensors_take_few_requests(run, proxy, url):
    for call in ("save", "save", "load"):
        proxy.reset()
        run(2, many_tensors, url, call)
        assert len(proxy.requests) <= 30, proxy.requests


def exchange_with_dcp(url):
    checkpoint.save(large_state(1), checkpoint_id=url + "/ours", format="dcp")
    dcp.load(state := large_state(0), checkpoint_id=url + "/ours")
    assert_same(state, large_state(1))
    for path in (url + "/theirs", url + "/ours"):
        dcp.save(large_state(2), checkpoint_id=path)
        assert load_large(path) == 2
    save_large(url + "/theirs", 3)
    assert load_large(url + "/theirs") == 3


def test_pytorch_and_shardkit_open_each_others_and_the_newest_save_loads(run, url):
    run(2, exchange_with_dcp, url)


def weight_in(url):
    checkpoint.load(state := {"w": rows(0, 2501, 2000)}, checkpoint_id=url)
    assert_same(state["w"], large_state(1)["w"])
    assert_same(checkpoint.read(url, "b")["b"], large_state(1)["b"].full_tensor())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("copy", ()),
        ("dcp", ("--format", "dcp")),
        ("state.pt", ()),
        ("parts", ("--format", "safetensors", "--max-file-size", "1MB")),
    ],
)
def test_every_format_converts_to_a_bucket_and_back(run, tool, url, tmp_path, name, options):
    run(2, save_large, url + "/first", 1)
    tool("convert", url + "/first", f"{url}/{name}", *options)
    run(3, weight_in, f"{url}/{name}")
    assert "2501" in tool("inspect", f"{url}/{name}")
    tool("convert", f"{url}/{name}", tmp_path / "back")
    tool("diff", tmp_path / "back", f"{url}/{name}")
    tool("convert", tmp_path / "back", f"{url}/{name}", *options, status=2)


def flip_a_bit(url):
    if dist.get_rank() == 0:
        path = max(bucket().find(url), key=bucket().size)
        content = bytearray(bucket().cat(path))
        content[len(content) // 2] ^= 1
        bucket().pipe(path, bytes(content))
    dist.barrier()


def manage_steps(url):
    state = {"frozen": rows(0, 301, 100), "trained": rows(1, 5, 3)}
    manager = checkpoint.Manager(url, keep_last=2, incremental=True, background=True)
    assert manager.resume(state) is None
    for step in range(1, 5):
        state["trained"] = rows(step, 5, 3)
        manager.save(state, step)
    manager.wait()
    assert manager.steps() == [3, 4]
    assert {name.partition("/")[0] for name in names_in(url)} == {"step-3", "step-4"}

    flip_a_bit(manager.path(4))
    fresh = {"frozen": rows(8, 301, 100), "trained": rows(9, 5, 3)}
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert checkpoint.Manager(url).resume(fresh) == 3
    assert "passed over step 4" in str(told[0].message)
    assert_same(fresh, state | {"trained": rows(3, 5, 3)})


def test_a_manager_keeps_shares_and_passes_over_steps(run, proxy, url):
    copies = []
    proxy.reset(lambda request: copies.append(request.headers.get("x-amz-copy-source")))
    run(2, manage_steps, url)
    assert len([source for source in copies if source]) == 3 * 2


def fill_with_other_objects(url):
    if dist.get_rank() == 0:
        bucket().pipe({f"{url}/a-{number}": b"" for number in range(1100)})


def test_a_listing_of_more_than_a_page(run, proxy, url):
    run(2, fill_with_other_objects, url)
    for _ in range(2):
        run(2, save_run, url, False)
    assert any("continuation-token" in request for request in proxy.requests)
    run(2, resume_run, url)
    assert len(run(2, names_in, url)[0]) == 1100 + 3


def written_to_stderr(call, url, on_terminal):
    reading, writing = pty.openpty() if on_terminal else os.pipe()
    kept = os.dup(2)
    os.dup2(writing, 2)
    os.environ["TERM"] = "xterm"
    call(url, 1) if call is save_large else call(url)
    os.write(2, b"$")
    os.dup2(kept, 2)
    text = b""
    while not text.endswith(b"$"):
        text += os.read(reading, 4096)
    return text[:-1].decode()


@pytest.mark.parametrize("on_terminal", [True, False])
def test_slow_calls_draw_a_bar_on_rank_0s_terminal_only(run, proxy, url, on_terminal):
    for label, call, slow in (
        ("save", save_large, ".pending"),
        ("load", load_large, "0.safetensors"),
    ):
        delays = [1.1]
        proxy.reset(
            lambda r, s=slow, d=delays: time.sleep(d.pop()) if d and r.path.endswith(s) else None
        )
        first, second = run(2, written_to_stderr, call, url, on_terminal)
        assert second == ""
        assert (
            (f"{label} [" in first and first.endswith("\r\x1b[K")) if on_terminal else first == ""
        )
