#!/usr/bin/env bash
# Usage: build.sh PRESET [TARGET...]
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/configure.sh "$1"
cmake --build --preset "$1" --parallel "$(scripts/jobs.sh)" ${2:+--target "${@:2}"}
