"""The drop-in, in processes of its own. tests/trainers has the real trainers."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import shardkit.checkpoint

TOOL = Path(sys.executable).with_name("shardkit")
BANNER = "stands in for PyTorch's FSDP and DCP"


def run(folder, *command, status=0, path=None, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | ({"PYTHONPATH": path} if path else {})
    result = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == status, result.stderr
    return result


TRAIN = """
    import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed._composable.fsdp import FSDPModule, fully_shard
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from beside import WIDTH

    assert __name__ == "__main__" and sys.argv[1:] == ["-m", "two words"]
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(WIDTH, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model(torch.full((WIDTH,), dist.get_rank() + 1.0)).sum().backward()
    optimizer.step()
    dcp.save({"model": get_state_dict(model, optimizer)[0]}, checkpoint_id="saved")
    assert isinstance(model, FSDPModule) and sys.modules["shardkit.fsdp"].summary(model)[0].gathers
"""


def test_an_unchanged_script_trains_and_saves_on_the_engine(tmp_path):
    launcher = [TOOL, "run", "-n", "2", sys.executable, "-m", "shardkit.dropin"]
    (tmp_path / "code").mkdir()
    files = {"code/train": TRAIN, "code/beside": "WIDTH = 5"}
    result = run(tmp_path, *launcher, "code/train.py", "-m", "two words", **files)
    assert result.stderr.count(BANNER) == 1
    assert {"manifest.json", ".metadata"} <= set(os.listdir(tmp_path / "saved"))
    torch.manual_seed(0)
    expected = torch.nn.Linear(5, 3).weight.detach() - 0.5 * 1.5
    torch.testing.assert_close(
        shardkit.checkpoint.read(tmp_path / "saved")["model"]["weight"], expected
    )


FAMILY = """
    import multiprocessing, subprocess, sys

    def check():
        from torch.distributed.fsdp import fully_shard
        assert fully_shard.__module__.startswith("shardkit")

    if __name__ == "__main__":
        child = multiprocessing.get_context("spawn").Process(target=check)
        child.start()
        for code in (
            "import shardkit.checkpoint, family; family.check()",
            "import sys, sitecustomize; assert sitecustomize.OWN and 'torch' not in sys.modules",
        ):
            subprocess.run([sys.executable, "-c", code], check=True)
        child.join()
        sys.exit(child.exitcode or 7)
"""


def test_the_processes_that_a_module_starts_get_it_too(tmp_path):
    command = [sys.executable, "-m", "shardkit.dropin", "-m", "family"]
    result = run(
        tmp_path, *command, status=7, path=str(tmp_path), family=FAMILY, sitecustomize="OWN = 1"
    )
    assert result.stderr.count(BANNER) == 1


LATE = """
    import argparse, functools, types, pytest, torch, torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
    import shardkit, shardkit.dropin, shardkit.fsdp

    def inside():
        from torch.distributed.checkpoint import save
        shardkit.dropin.install()

    def default(shard=fully_shard, *, other=fully_shard):
        return shard, other

    class Holder:
        shard = fully_shard

    class Wrapper(FSDP):
        pass

    held = {"shard": fully_shard}, [fully_shard], functools.partial(fully_shard, mesh=None)
    closure = (lambda shard: lambda: shard)(fully_shard)
    instance = types.SimpleNamespace(shard=fully_shard)
    assert Holder.shard is fully_shard
    dcp.save({"arguments": argparse.Namespace(a=1)}, checkpoint_id="stock")

    with pytest.raises(shardkit.Error, match=r"the variable save of inside\\(\\)"):
        inside()
    frozen = (fully_shard, 1)
    with pytest.raises(shardkit.Error, match="a tuple holds PyTorch's fully_shard"):
        shardkit.dropin.install()
    assert fully_shard is not shardkit.fsdp.fully_shard
    del frozen

    shardkit.dropin.install()
    shardkit.dropin.install()
    found = (fully_shard, *default(), Holder.shard, held[0]["shard"], held[1][0], held[2].func)
    assert {*found, closure(), instance.shard} == {shardkit.fsdp.fully_shard}
    assert FSDP is shardkit.fsdp.FullyShardedDataParallel
    with pytest.raises(shardkit.Error, match="bound before the drop-in"):
        Wrapper(torch.nn.Linear(1, 1))

    dcp.load(state := {"arguments": None}, checkpoint_id="stock")
    dcp.save(state, checkpoint_id="memory://bucket/run")
    dcp.load(again := {"arguments": None}, checkpoint_id="memory://bucket/run")
    assert again == {"arguments": argparse.Namespace(a=1)}
"""


def test_names_that_were_bound_before_are_mended_or_refused(tmp_path):
    run(tmp_path, sys.executable, "late.py", late=LATE)


SHARDED_FIRST = """
    import torch, torch.distributed as dist, shardkit.dropin
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = fully_shard(torch.nn.Linear(1, 1))
    shardkit.dropin.install()
"""


def test_it_refuses_to_follow_pytorchs_own_sharding(tmp_path):
    result = run(tmp_path, sys.executable, "first.py", status=1, first=SHARDED_FIRST)
    assert "PyTorch has sharded a model" in result.stderr


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--fast", "train.py"], ["absent.py"]])
def test_bad_arguments_get_the_usage(arguments):
    from shardkit.dropin.__main__ import main

    with pytest.raises(SystemExit, match=r"usage: python -m shardkit\.dropin"):
        main(arguments)
