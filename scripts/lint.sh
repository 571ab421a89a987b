#!/usr/bin/env bash
# Runs every linter, the quick ones first, and fails at the end if any did.
set -euo pipefail
cd "$(dirname "$0")/.."

failed=()
check() {
  echo "lint: $1"
  "${@:2}" || failed+=("$1")
}

check "formatting (mend with: make format)" scripts/format.sh --check
check layers .venv/bin/python scripts/check_layers.py
check ruff .venv/bin/ruff check --quiet
check mypy .venv/bin/python -m mypy
check "the NCCL file" scripts/compile_nccl.sh .venv
scripts/configure.sh release
check clang-tidy .venv/bin/python scripts/tidy.py build/release --jobs "$(scripts/jobs.sh)"

if ((${#failed[@]} > 0)); then
  printf 'lint: failed: %s\n' "${failed[@]}" >&2
  exit 1
fi
