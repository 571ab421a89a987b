#pragma once

#include <stdexcept>

namespace shardkit {

/// Every failure that shardkit reports. The text names the operation, the thing at fault, what was
/// expected and found, and the remedy where there is one.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace shardkit
