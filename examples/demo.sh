#!/usr/bin/env bash
# Usage: demo.sh [TEXT]. Trains a small GPT on 2 ranks, saves it, and carries on with 3 ranks.
# Without TEXT it learns from the project's own docs and sources. `make demo` builds and runs it.
set -euo pipefail
export LC_NUMERIC=C

root=$(cd "$(dirname "$0")/.." && pwd)
readonly root
readonly shardkit=${SHARDKIT_TOOL:-$root/build/release/bin/shardkit}
readonly trainer=${SHARDKIT_TRAIN_GPT:-$root/build/release/bin/train_gpt}
readonly steps=${SHARDKIT_DEMO_STEPS:-200}

heading() { printf '\n== %s\n' "$1"; }
die() {
  printf 'demo: %s\n' "$1" >&2
  exit 1
}

[[ -x $shardkit && -x $trainer ]] || die "the programs are not built; run \`make demo\`"
run=$(mktemp -d "${TMPDIR:-/tmp}/shardkit-demo.XXXXXX")
readonly run
trap 'rm -rf "$run"' EXIT

text=${1:-}
if [[ -z $text ]]; then
  text=$run/text
  cat "$root"/docs/*.md "$root"/src/shardkit/*/*.h >"$text"
fi

# train RANKS OPTION...
train() { "$shardkit" run -n "$1" "$trainer" "${@:2}" -- "$text"; }

heading "Train on 2 ranks, and save"
train 2 --steps "$steps" --save "$run/two" --log "$run/before" --sample 0

heading "Load on 3 ranks, save again, and compare every weight and the optimizer's state"
train 3 --resume "$run/two" --steps "$steps" --save "$run/three" --sample 0
"$shardkit" diff "$run/two" "$run/three" || die "the resumed model differs from the saved one"

heading "Carry on with 3 ranks"
train 3 --resume "$run/two" --steps $((2 * steps)) --log "$run/after"

heading "Validation loss"
read -r _ _ initial <"$run/before"
read -r _ _ saved < <(tail -n 1 "$run/before")
read -r _ _ resumed <"$run/after"
read -r _ _ final < <(tail -n 1 "$run/after")
printf '%-20s %.4f\n' "untrained" "$initial" "saved by 2 ranks" "$saved" \
  "resumed by 3 ranks" "$resumed" "trained further" "$final"
# The ranks split the batch differently, which changes the rounding.
awk -v a="$saved" -v b="$resumed" 'BEGIN { exit !(a b !~ /nan|inf/ && (a - b) ^ 2 < 1e-8) }' ||
  die "the resumed model differs: its loss is $resumed, but the saved one's was $saved"
echo "The run carried on from where it was saved."
