#!/usr/bin/env bash
# Usage: other_torch.sh oldest|newest [PYTEST_ARGUMENT...]. Installs the package with pip, as a user
# does, beside the torch of requirements/NAME.txt. Then it runs the main job there, and the tests of
# what relies on torch's internals, or else the Python tests that the arguments select.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly venv=build/$1/venv tree=build/$1/tree
jobs=$(scripts/jobs.sh)
# Without optimisation, since the build takes longer than the tests.
CMAKE_BUILD_PARALLEL_LEVEL=$jobs "$venv/bin/python" -m pip install --quiet \
  --disable-pip-version-check --no-build-isolation --no-deps --force-reinstall . \
  --config-settings={build-dir="$tree",cmake.build-type=None} \
  --config-settings=cmake.define.{CMAKE_CXX_FLAGS=-O0,SHARDKIT_TESTS=ON}

# The oldest has another kind of copy-on-write, and CI has no time to build these for both.
if [[ $1 == oldest ]]; then
  cmake --build "$tree" --parallel "$jobs" --target engine_tests
  ctest --test-dir "$tree" --output-on-failure --no-tests=error -R 'engine_(shm|c10d)_3'
fi
scripts/compile_nccl.sh "$venv"
cmake --build "$tree" --parallel "$jobs" --target _checking_device
export CHECKING_DEVICE_BUILD=$PWD/$tree
"$venv/bin/shardkit" run -n 2 "$venv/bin/python" tests/gpu/on_device.py checking
tests=("${@:2}")
if ((${#tests[@]} == 0)); then
  tests=(tests/python/test_{background_saves,shard_memory,unsharded_weights,writes}.py)
  # It compares with torch's own FSDP2, which treats a list of modules otherwise in 2.11.
  tests+=(-k "not when_fsdp2s_are")
fi
"$venv/bin/python" -m pytest "${tests[@]}"
