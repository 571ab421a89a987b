#!/usr/bin/env bash
# Usage: sanitize.sh PRESET... Builds and runs the tests of each.
set -euo pipefail
cd "$(dirname "$0")/.."

# Older sanitizer runtimes crash at start under the wide address randomisation of newer kernels.
fixed_addresses=(setarch "$(uname -m)" --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

for preset in "$@"; do
  scripts/build.sh "$preset"
  "${fixed_addresses[@]}" ctest --preset "$preset"
done
