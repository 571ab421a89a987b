#!/usr/bin/env bash
# Formats all code; with --check, only says what is not formatted.
set -euo pipefail
cd "$(dirname "$0")/.."

clang_mode=(-i)
if [[ ${1:-} == --check ]]; then clang_mode=(--dry-run --Werror); fi
status=0
find . \( -name build -o -name '.?*' \) -prune -o \( -name '*.h' -o -name '*.cpp' \) -print0 |
  xargs -0 .venv/bin/clang-format "${clang_mode[@]}" || status=1
if (($# == 0)); then .venv/bin/ruff check --quiet --select I --fix; fi
.venv/bin/ruff format --quiet "$@" || status=1
exit "$status"
