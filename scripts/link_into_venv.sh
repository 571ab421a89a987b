#!/usr/bin/env bash
# Makes the tool and the Python package of this checkout available from .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

if ! cmp -s build/release/bin/shardkit .venv/bin/shardkit; then
  # By renaming, since a running job holds the old file.
  cp build/release/bin/shardkit .venv/bin/shardkit.new
  mv .venv/bin/shardkit.new .venv/bin/shardkit
fi
site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
printf '%s\n' "$PWD/python" >"$site/shardkit.pth"
