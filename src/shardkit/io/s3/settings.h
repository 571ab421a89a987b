#pragma once

#include <cstddef>
#include <string>

namespace shardkit::io::s3 {

/// What AWS's tools take from the environment and from ~/.aws/config, apart from credentials.
struct Settings {
  std::string region;
  std::string endpoint;  ///< Empty for AWS itself.
  std::string ca_bundle;
  bool path_style = false;
  bool fips = false;
  bool dual_stack = false;
  size_t attempts = 0;  ///< Of each request.
};

/// The library must have been initialised. Throws for a profile that does not exist.
Settings read_settings();

}  // namespace shardkit::io::s3
