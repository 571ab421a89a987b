import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class Tool:
    """The `shardkit` command under test."""

    def __init__(self, path):
        self.path = str(path)

    def __call__(self, *arguments, status=0, **options):
        result = subprocess.run(
            [self.path, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
            **options,
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).stdout)


@pytest.fixture(scope="session")
def tool():
    return Tool(Path(os.environ.get("SHARDKIT_TOOL", ROOT / ".venv/bin/shardkit")).absolute())
