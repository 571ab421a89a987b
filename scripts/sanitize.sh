#!/usr/bin/env bash
# Builds and runs the torch-free tests under ASan with UBSan, then under TSan.
set -euo pipefail
cd "$(dirname "$0")/.."

# Older sanitizer runtimes crash at start under the wide address randomisation of newer kernels.
fixed_addresses=(setarch "$(uname -m)" --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

for preset in asan tsan; do
  scripts/build.sh "$preset"
  "${fixed_addresses[@]}" ctest --preset "$preset"
done
