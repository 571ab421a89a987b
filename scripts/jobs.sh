#!/usr/bin/env bash
# Prints how many compilers to run at once: one a core, as far as memory allows.
# CMAKE_BUILD_PARALLEL_LEVEL overrides it.
set -euo pipefail

if [[ -n ${CMAKE_BUILD_PARALLEL_LEVEL:-} ]]; then
  echo "$CMAKE_BUILD_PARALLEL_LEVEL"
  exit
fi

readonly bytes_per_job=$((2 << 30)) # A file that includes torch's headers needs about this much.
jobs=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
at_most() { if (($1 < jobs)); then jobs=$(($1 > 1 ? $1 : 1)); fi; }

at_most $(($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) * 1024 / bytes_per_job))
# In a container, nproc and /proc/meminfo describe the host.
for file in /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes; do
  if [[ -r $file && $(<"$file") != max ]]; then at_most $(($(<"$file") / bytes_per_job)); fi
done
if [[ -r /sys/fs/cgroup/cpu.max ]]; then
  read -r quota period </sys/fs/cgroup/cpu.max
  if [[ $quota != max ]]; then at_most $(((quota + period - 1) / period)); fi
fi
echo "$jobs"
