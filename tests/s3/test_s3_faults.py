"""A server that misbehaves, clients that die, and settings that are wrong."""

import itertools
import os
import random
import signal
import subprocess
import time

import minio
import pytest
import torch
import torch.distributed as dist
from test_s3 import bucket, load_large, names_in, save_large

from shardkit import checkpoint


@pytest.mark.parametrize("fault", ["throttle", "fail", "drop", "lose answer", "cut"])
def test_a_fault_in_a_third_of_the_requests_costs_nothing(run, proxy, url, fault):
    draw = random.Random(0)
    proxy.reset(lambda request: fault if draw.random() < 1 / 3 else None)
    for seed in (1, 2):
        run(2, save_large, url, seed)
    assert run(2, load_large, url) == [2, 2]
    assert len(run(2, names_in, url)[0]) == 3


def test_commits_whose_answers_are_lost(run, proxy, url):
    for seed in (1, 2):
        seen = set()

        def lose_once(request, seen=seen):
            ends_upload = request.command == "POST" and "uploadId" in request.path
            commits = request.command == "PUT" and request.path.endswith("manifest.json")
            if (ends_upload or commits) and request.path not in seen:
                return seen.add(request.path) or "lose answer"
            return None

        proxy.reset(lose_once)
        run(2, save_large, url, seed)
        assert len(seen) == 3
        assert run(2, load_large, url) == [seed] * 2


def small_or_large(seed):
    return {"seed": seed, "w": torch.full((2_200_000,), float(seed))}


def save_in_a_child(url, seed, pid_file):
    """A forked child needs a client of its own, too."""
    if dist.get_rank() != 0:
        return None
    state = small_or_large(seed)
    if (child := os.fork()) == 0:
        pid_file.write_text(str(os.getpid()))
        try:
            checkpoint.save(state, checkpoint_id=url, no_dist=True)
            os._exit(0)
        finally:
            os._exit(1)
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    pid_file.unlink()  # While the number is still the child's.
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    found = checkpoint.read(url)
    assert torch.equal(found["w"], small_or_large(found["seed"])["w"])
    return status, found["seed"]


def unfinished_uploads(url):
    keys = [upload["Key"] for upload in bucket().list_multipart_uploads(minio.BUCKET)]
    return [key for key in keys if f"s3://{minio.BUCKET}/{key}".startswith(url)]


def test_an_overwrite_that_is_killed_at_any_request_leaves_the_old_or_the_new(
    run, proxy, url, tmp_path
):
    pid_file = tmp_path / "pid"
    stored = run(2, save_in_a_child, url, 0, pid_file)[0][1]
    outcomes = set()
    for seed in itertools.count(1):

        def kill(request, at=seed):
            if len(proxy.requests) == at and pid_file.exists():
                os.kill(int(pid_file.read_text()), signal.SIGKILL)

        proxy.reset(kill)
        status, found = run(2, save_in_a_child, url, seed, pid_file)[0]
        assert found == seed if status == 0 else found in (stored, seed)
        outcomes.add((status, found == seed))
        stored = found
        if status == 0:
            break
    assert outcomes == {(-signal.SIGKILL, False), (-signal.SIGKILL, True), (0, True)}

    # The killed saves' files stay while they may be running, and go once their leases have run out.
    assert len(run(2, names_in, url)[0]) > 2
    assert run(2, unfinished_uploads, url)[0]
    proxy.reset()
    proxy.seconds_ahead = 200
    run(2, save_large, url, 1)
    assert len(run(2, names_in, url)[0]) == 3
    assert not run(2, unfinished_uploads, url)[0]


def save_alone_in_turns(url):
    for turn in range(6):
        seed = 10 * dist.get_rank() + turn
        checkpoint.save(small_or_large(seed), checkpoint_id=url, no_dist=True)
    dist.barrier()
    found = checkpoint.read(url)
    assert found["seed"] % 10 == 5
    assert torch.equal(found["w"], small_or_large(found["seed"])["w"])


def test_three_jobs_on_one_prefix(run, url):
    run(3, save_alone_in_turns, url)


def wait_for_a_slow_rank(url):
    os.environ["SHARDKIT_TIMEOUT"] = "1"
    try:
        group = dist.new_group()
        state = {f"of {dist.get_rank()}": torch.ones(3)}
        checkpoint.save(state, checkpoint_id=url, process_group=group)
    finally:
        del os.environ["SHARDKIT_TIMEOUT"]


def test_a_slow_upload_does_not_run_into_the_timeout(run, proxy, url):
    proxy.reset(lambda request: time.sleep(4 * request.path.endswith("-00001.safetensors")))
    run(2, wait_for_a_slow_rank, url)


@pytest.fixture
def sample():
    return minio.ROOT / "tests/data/version1-python"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, "SignatureDoesNotMatch"),
        ({"AWS_ACCESS_KEY_ID": "nobody"}, "InvalidAccessKeyId"),
        ({"AWS_SESSION_TOKEN": "not-the-secret"}, "InvalidToken"),
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "no AWS credentials"),
        ({"AWS_PROFILE": "absent"}, "no such profile"),
        ({"AWS_ENDPOINT_URL": "http://me:not-the-secret@127.0.0.1:1"}, "no credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:1", "AWS_MAX_ATTEMPTS": 2}, "refused"),
    ],
)
def test_wrong_settings_get_a_clear_error_with_no_secret(
    tool, proxy, url, sample, settings, reason
):
    for arguments in (("verify", url), ("convert", sample, url)):
        output = tool(*arguments, status=2, **settings)
        assert reason in output
        assert "not-the-secret" not in output and minio.SECRET not in output
    assert len(proxy.requests) <= 4


def test_a_wrong_url_gets_a_clear_error(tool, url, sample):
    assert "NoSuchBucket" in tool("convert", sample, "s3://absent/run", status=2)
    assert "does not exist" in tool("inspect", url, status=2)
    assert "a . or .." in tool("inspect", url + "/../x", status=2)
    assert "hidden" not in tool("convert", sample, "s3://key:hidden@bucket/run", status=2)


@pytest.mark.parametrize("fault", ["ignore condition", "refuse"])
def test_a_store_without_conditional_writes_is_refused(run, tool, proxy, url, sample, fault):
    def is_conditional(request):
        return request.command == "PUT" and {"If-Match", "If-None-Match"} & set(request.headers)

    proxy.reset(lambda request: fault if is_conditional(request) else None)
    assert "condition" in tool("convert", sample, url, status=2)
    assert run(2, names_in, url)[0] == []


def test_a_profile_gives_the_keys_and_the_endpoint(tool, url, sample, tmp_path):
    (tmp_path / "config").write_text(
        "[profile work]\nservices = local\n\n"
        f"[services local]\ns3 =\n  endpoint_url = http://127.0.0.1:{minio.PORT}\n"
    )
    (tmp_path / "credentials").write_text(
        f"[work]\naws_access_key_id = {minio.KEY}\naws_secret_access_key = {minio.SECRET}\n"
    )
    settings = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    settings["AWS_CONFIG_FILE"] = tmp_path / "config"
    settings["AWS_SHARED_CREDENTIALS_FILE"] = tmp_path / "credentials"
    tool("convert", sample, url, AWS_PROFILE="work", **settings)
    tool("diff", sample, url)


def test_tls_trusts_only_the_given_certificates(server, tmp_path):
    (certs := tmp_path / "certs").mkdir()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt"
    names = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run([*request.split(), *names.split()], cwd=certs, check=True, capture_output=True)
    torch.save({"w": torch.randn(3_000_000)}, local := tmp_path / "state.pt")

    with minio.Minio(tmp_path) as secure:

        def call(*arguments, **settings):
            program, endpoint = minio.ROOT / ".venv/bin/shardkit", f"https://localhost:{minio.PORT}"
            process = secure.start(program, *arguments, AWS_ENDPOINT_URL=endpoint, **settings)
            return process.communicate(timeout=100)[0], process.returncode

        for command in ("convert", "diff"):
            output, status = call(
                command, local, "s3://bucket/x", AWS_CA_BUNDLE=certs / "public.crt"
            )
            assert status == 0, output
        output, status = call("verify", "s3://bucket/x")
        assert status == 2 and "AWS_CA_BUNDLE" in output, output
