#pragma once

#include <string_view>

#include "shardkit/base/fail.h"

namespace shardkit::format {

/// Throws unless a file name that an index gives stays inside the index's folder. Links are another
/// matter, and are followed: a Hugging Face cache consists of them.
inline void check_stays_in_folder(std::string_view name) {
  if (name.empty() || name.starts_with('/') || name.find('\0') != std::string_view::npos ||
      concat("/", name, "/").find("/../") != std::string::npos) {
    fail("the file name ", quote(name), " leaves the checkpoint's folder");
  }
}

}  // namespace shardkit::format
