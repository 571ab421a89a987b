#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace shardkit::comm {

/// Raises the process's soft limit on open files by `count`, as far as the hard limit allows. The
/// usual 1,024 are too few for a socket to each rank of a large job, and are the program's own.
inline void reserve_descriptors(int count) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max) return;
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur + count, limit.rlim_max);
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace shardkit::comm
