import contextlib
import sys
from pathlib import Path

import minio
import pytest
from proxy import Proxy

sys.path.append(str(Path(__file__).parents[1] / "python"))


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    if reason := minio.why_not_possible():
        pytest.skip(reason)
    with minio.Minio(tmp_path_factory.mktemp("minio")) as running, running.inside(Proxy) as proxy:
        running.proxy, running.pools = proxy, {}
        yield running
        for ranks in running.pools.values():
            ranks.close()
        proxy.shutdown()


@pytest.fixture
def proxy(server):
    server.proxy.reset()
    yield server.proxy
    server.proxy.reset()


@pytest.fixture
def url(request, server):
    return f"s3://{minio.BUCKET}/{request.node.originalname}/{id(request)}"


@pytest.fixture
def run(server, proxy):
    """Calls a function on so many ranks, which reach the server through the proxy."""
    from ranks import Ranks

    def on_ranks(size, function, *arguments, **options):
        if size not in server.pools or not server.pools[size].processes:
            server.pools[size] = Ranks(size)
            server.pools[size].run(minio.enter, server.pid, minio.PROXY_PORT)
        return server.pools[size].run(function, *arguments, **options)

    return on_ranks


@pytest.fixture
def tool(server, proxy):
    def call(*arguments, status=0, **settings):
        program = minio.ROOT / ".venv/bin/shardkit"
        with contextlib.ExitStack() as stack:
            process = server.start(program, *arguments, port=minio.PROXY_PORT, **settings)
            stack.callback(process.kill)
            output = process.communicate(timeout=60)[0]
        assert process.returncode == status, output
        return output

    return call
