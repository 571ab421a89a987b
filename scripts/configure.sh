#!/usr/bin/env bash
# Usage: configure.sh PRESET. Brings build/PRESET's build files up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly tree=build/$1
# CMake refuses a tree that was configured before the checkout was moved or copied.
if [[ -f $tree/CMakeCache.txt ]]; then
  home=$(sed -n 's/^CMAKE_HOME_DIRECTORY:INTERNAL=//p' "$tree/CMakeCache.txt")
  if [[ ! $home -ef . ]]; then rm -rf "$tree"; fi
fi
if [[ $tree/build.ninja -nt CMakePresets.json ]]; then
  ninja -C "$tree" build.ninja >"$tree/configure.log" || { cat "$tree/configure.log" && false; }
else
  cmake --preset "$1" --log-level=WARNING
fi
