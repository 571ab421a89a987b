#!/usr/bin/env bash
# Usage: compile_nccl.sh VENV. Compiles the one file that needs CUDA's headers against that torch.
# The headers come from NVIDIA's wheels, so it needs no toolkit.
set -euo pipefail
cd "$(dirname "$0")/.."

site=$("$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
includes=()
for folder in "$site"/{torch,torch/include/torch/csrc/api,nvidia/*}/include; do includes+=(-isystem "$folder"); done
${CXX:-c++} -std=c++20 -fsyntax-only -Wall -Wextra -Werror -Isrc "${includes[@]}" \
  src/shardkit/comm/accelerator_backend_nccl.cpp
