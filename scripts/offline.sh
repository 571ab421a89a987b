#!/usr/bin/env bash
# Copies the C++ libraries that setup.sh installs into .offline, for a machine with no network.
set -euo pipefail
cd "$(dirname "$0")/.."

mkdir -p .offline
# The name of Abseil's package of shared libraries holds its release.
absl=$(dpkg-query --show --showformat='${Depends}' libabsl-dev | grep -o 'libabsl2[0-9a-z]*')
dpkg --listfiles libabsl-dev "$absl" libcli11-dev libgmock-dev libgtest-dev libdeflate-dev \
  libdeflate0 libutfcpp-dev nlohmann-json3-dev libxxhash-dev |
  grep -E '^/usr/(include|lib|share/cmake)/' |
  tar --create --no-recursion --files-from=- 2>/dev/null | tar --extract --directory=.offline
du -sh .offline
