#!/usr/bin/env bash
# Installs whatever is missing of the named groups, and nothing else.
#   system    build tools and C++ libraries
#   libtorch  .venv with as much of torch as a C++ program needs
#   python    .venv with all of torch, and the test packages
#   linters   the linters, in .venv
#   bench     DeepSpeed, in .venv
#   oldest    build/oldest/venv with the oldest torch that we support
#   newest    build/newest/venv with the newest
#   s3        build/s3 with AWS's client library, which is built from its Python package
#   minio     build/minio with that server, for the tests of S3, if micromamba is there
#   clang     clang with libFuzzer
#   network   iproute2, for the tests with two hosts, which only root can run
# PYTHON names the interpreter that the environments are made from.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly groups=" $* " compiler=${CXX:-c++}
python=${PYTHON:-python3} venv=.venv
if [[ -x .venv/bin/python ]]; then python=.venv/bin/python; fi

wants() { [[ $groups == *" $1 "* ]]; }
has() { command -v "$1" >/dev/null; }
die() {
  echo "setup: $*" >&2
  exit 1
}

# Asks the compiler, not the package manager, so that a library installed in any way counts.
missing_libraries() {
  local header package
  while read -r header package; do
    if ! printf '#if !__has_include(<%s>)\n#error\n#endif\n' "$header" |
      $compiler -E -x c++ - &>/dev/null; then
      echo "$package"
    fi
  done
}

needed_libraries() {
  cat <<'LIBRARIES'
absl/strings/escaping.h libabsl-dev
CLI/CLI.hpp libcli11-dev
gmock/gmock.h libgmock-dev
gtest/gtest.h libgtest-dev
libdeflate.h libdeflate-dev
nlohmann/json.hpp nlohmann-json3-dev
utf8cpp/utf8.h libutfcpp-dev
xxhash.h libxxhash-dev
LIBRARIES
}

missing_python_parts() {
  if ! has "$python"; then
    printf '%s\n' python3 python3-venv python3-dev
    return
  fi
  "$python" - <<'PYTHON'
import importlib.util, os, sys, sysconfig
name = "python%d.%d" % sys.version_info[:2]
if not importlib.util.find_spec("ensurepip"):
    print(name + "-venv")
if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
    print(name + "-dev")
PYTHON
}

missing_packages() {
  if wants system; then
    $compiler --version &>/dev/null || echo g++
    has cmake || echo cmake
    has ninja || echo ninja-build
    needed_libraries | missing_libraries
  fi
  if wants s3; then missing_libraries <<<"openssl/ssl.h libssl-dev"; fi
  if [[ $groups =~ libtorch|python|linters|oldest|newest|s3 ]]; then missing_python_parts; fi
  if wants network && ((EUID == 0)); then has ip || echo iproute2; fi
  if wants clang; then
    has clang++ || echo clang
    if ! echo 'extern "C" int LLVMFuzzerTestOneInput() { return 0; }' |
      clang++ -fsanitize=fuzzer,address -x c++ - -o /dev/null &>/dev/null; then
      echo libclang-rt-dev
    fi
  fi
}

install_packages() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  if ((EUID != 0)); then
    has sudo || return
    as_root=(sudo "${as_root[@]}")
  fi
  has apt-get || return
  echo "setup: installing $*"
  local apt=("${as_root[@]}" apt-get -qq -o DPkg::Lock::Timeout=300)
  # An interrupted installation leaves dpkg refusing all others until this has run.
  if compgen -G '/var/lib/dpkg/updates/*' >/dev/null; then "${as_root[@]}" dpkg --configure -a; fi
  # One unreachable source fails the update, though the others may have all that we need.
  "${apt[@]}" update || true
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

make_venv() {
  if [[ -x "$venv/bin/python" && -x "$venv/bin/pip" && ! -e "$venv/.creating" ]]; then return; fi
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
    die "$python is $("$python" -V), but 3.10 or later is needed; name one with PYTHON=..."
  echo "setup: creating $venv"
  mkdir -p "$venv"
  touch "$venv/.creating"
  rm -f "$venv"/.installed-* "$venv"/bin/python*
  "${PYTHON:-python3}" -m venv "$venv"
  # venv passes over a pip that an interrupted run left half written.
  if [[ ! -x "$venv/bin/pip" ]] || ! "$venv/bin/python" -m pip --version &>/dev/null; then
    "${PYTHON:-python3}" -m venv --clear "$venv"
  fi
  rm -f "$venv/.creating"
}

# Prints a list of requirements and those that it includes.
expand_list() { (cd requirements && sed -n 's/^-r //p' "$1" | xargs cat "$1"); }

# pip would do it on one core, and for the demo too, which imports nothing. Left undone, every
# import of torch takes seconds where PYTHONDONTWRITEBYTECODE is set. Packages hold a few files that
# are not for this Python, so failures are passed over.
compile_modules() {
  "$venv/bin/python" -m compileall -qq -j "$(scripts/jobs.sh)" "$venv/lib" &>/dev/null || true
}

# install_requirements NAME [PIP_OPTION...]
install_requirements() {
  local list=requirements/$1.txt done=$venv/.installed-$1 begun=$venv/.installing-$1 repair=()
  make_venv
  if [[ -e $done && $(expand_list "$1.txt") == "$(<"$done")" ]]; then return; fi
  # pip would take a package that it was cut off in the middle of for an installed one.
  if [[ -e $begun ]]; then repair=(--ignore-installed); fi
  echo "setup: installing $list into $venv"
  touch "$begun"
  "$venv/bin/python" -m pip install --disable-pip-version-check --no-compile "${repair[@]}" \
    "${@:2}" -r "$list" |
    sed -u '/^Requirement already satisfied/d' ||
    die "pip could not install $list; mend what it says above and run this again"
  if [[ $1 != libtorch && $1 != lint && $1 != torchtitan ]]; then compile_modules; fi
  expand_list "$1.txt" >"$done"
  rm "$begun"
}

# Debian has no package of it. The libraries are static, so they cannot clash with the copies that
# other Python packages bring.
build_s3_client() {
  local work=build/s3-source wanted
  wanted=$(expand_list s3.txt)
  if [[ -e build/s3/.built && $wanted == "$(<build/s3/.built)" ]]; then return; fi
  echo "setup: building AWS's client library into build/s3"
  rm -rf "$work" build/s3
  venv=$work/venv make_venv
  "$work/venv/bin/python" -m pip download --quiet --disable-pip-version-check --no-deps \
    --no-binary awscrt --dest "$work" -r requirements/s3.txt
  tar --extract --file "$work"/awscrt-*.tar.gz --directory "$work" --strip-components 1
  if ! (
    export CMAKE_BUILD_PARALLEL_LEVEL CFLAGS='-fPIC -fvisibility=hidden'
    CMAKE_BUILD_PARALLEL_LEVEL=$(scripts/jobs.sh)
    cmake -S "$work/crt" -B "$work/tree" -G Ninja -DCMAKE_BUILD_TYPE=MinSizeRel -DUSE_OPENSSL=ON \
      -DAWS_ENABLE_S3_ENDPOINT_RESOLVER=ON -DCMAKE_INSTALL_LIBDIR=lib \
      -DCMAKE_INSTALL_PREFIX="$PWD/build/s3" && cmake --build "$work/tree" --target install
  ) >"$work/log" 2>&1; then
    die "AWS's client library did not build; see $work/log"
  fi
  echo "$wanted" >build/s3/.built
  rm -rf "$work"
}

mapfile -t missing < <(missing_packages)
if ((${#missing[@]} > 0)) && ! install_packages "${missing[@]}"; then
  die "these system packages are missing and could not be installed; as root, run:" \
    "apt-get install ${missing[*]}"
fi
if wants libtorch || wants python; then install_requirements libtorch --no-deps; fi
if wants python; then
  install_requirements torchtitan --no-deps
  install_requirements dev
fi
if wants s3; then build_s3_client; fi
if wants minio && has micromamba && [[ ! -x build/minio/bin/minio ]]; then
  echo "setup: installing MinIO into build/minio"
  micromamba create --quiet --yes --prefix "$PWD/build/minio" --channel conda-forge minio-server >/dev/null
fi
if wants linters; then install_requirements lint; fi
if wants bench; then install_requirements bench; fi
for name in oldest newest; do
  if wants $name; then venv=build/$name/venv install_requirements $name; fi
done
