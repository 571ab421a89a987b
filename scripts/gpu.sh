#!/usr/bin/env bash
# Usage: gpu.sh test|bench. Builds against the torch of PYTHON as it stands, and installs nothing.
# With no network, bring the libraries that `make offline` has put in .offline.
# DEVICE=checking rehearses it on the checking device, with a small model.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(command -v "${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}")
python=$(realpath --no-symlinks "$python")
readonly device=${DEVICE:-cuda}
if [[ $device == cuda ]] && ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "gpu: the torch of $python sees no GPU; name another interpreter with PYTHON=..." >&2
  exit 1
fi

readonly build=build/gpu
# Abseil's libraries need each other, and a program's run path does not serve for that.
if [[ -d .offline ]]; then
  LD_LIBRARY_PATH=$PWD/.offline/usr/lib/$(uname -m)-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export LD_LIBRARY_PATH
fi
cuda=OFF
if command -v nvcc >/dev/null; then cuda=ON; fi
cmake -S . -B $build -DPython_EXECUTABLE="$python" -DCMAKE_PREFIX_PATH="$PWD/.offline/usr" \
  -DSHARDKIT_PYTHON=IN_PLACE -DSHARDKIT_TESTS=ON -DSHARDKIT_CUDA=$cuda --log-level=WARNING
targets=(shardkit_cli shardkit_python)
if [[ $1 == test && $cuda == ON ]]; then targets+=(gpu_tests); fi
if [[ $device == checking ]]; then targets+=(_checking_device); fi
cmake --build $build --parallel "$(scripts/jobs.sh)" --target "${targets[@]}"
export PYTHONPATH=$PWD/python CHECKING_DEVICE_BUILD=$PWD/$build

if [[ $1 == bench && $device == checking ]]; then
  exec $build/bin/shardkit run -n 2 "$python" tests/gpu/step.py checking \
    --layers=2 --width=64 --vocabulary=101 --tokens=8
elif [[ $1 == bench ]]; then
  $build/bin/shardkit run -n 2 "$python" tests/gpu/step.py cuda
  exec "$python" benchmarks/host_overhead.py --device cuda
fi
for ranks in 1 2; do $build/bin/shardkit run -n $ranks "$python" tests/gpu/on_device.py "$device"; done
if [[ $cuda == OFF ]]; then
  echo "gpu: the C++ front was not tested, since there is no CUDA toolkit (nvcc)"
elif [[ $device == checking ]]; then
  echo "gpu: the C++ front's NCCL tests were built; running them takes a GPU"
else
  ranks=$("$python" -c 'import torch; print(min(torch.cuda.device_count(), 4))')
  $build/bin/shardkit run -n "$ranks" $build/tests/gpu/gpu_tests
fi
