#!/usr/bin/env bash
# Usage: fuzz.sh SECONDS [NAME...]. Runs tests/fuzz/NAME_fuzz.cpp, or every fuzzer, for that long
# each, starting from tests/fuzz/seeds/NAME. New inputs, logs and crashes stay in build/fuzz/runs.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly duration=$1
[[ $duration =~ ^[1-9][0-9]*$ ]] || {
  echo "fuzz: SECONDS must be a positive whole number, not \"$duration\"" >&2
  exit 2
}
names=("${@:2}")
if ((${#names[@]} == 0)); then
  mapfile -t names < <(basename -s _fuzz.cpp tests/fuzz/*_fuzz.cpp)
fi
scripts/build.sh fuzz "${names[@]/%/_fuzz}"

# See sanitize.sh.
fixed_addresses=(setarch "$(uname -m)" --addr-no-randomize)
"${fixed_addresses[@]}" true 2>/dev/null || fixed_addresses=()

for name in "${names[@]}"; do
  run=build/fuzz/runs/$name
  mkdir -p "$run/corpus"
  inputs=("$run/corpus")
  if [[ -d tests/fuzz/seeds/$name ]]; then inputs+=("tests/fuzz/seeds/$name"); fi
  if ! "${fixed_addresses[@]}" "build/fuzz/tests/fuzz/${name}_fuzz" -max_total_time="$duration" \
    -timeout=20 -artifact_prefix="$run/" "${inputs[@]}" &>"$run/log"; then
    tail -n 60 "$run/log"
    echo "fuzz: $name failed; its input and log are in $run" >&2
    exit 1
  fi
  echo "fuzz: $name: $(tail -n 1 "$run/log")"
done
