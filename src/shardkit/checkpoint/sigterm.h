#pragma once

#include <memory>

namespace shardkit::checkpoint {

/// Keeps SIGTERM from ending this process until the last holder lets go.
std::shared_ptr<void> catch_sigterm();

/// Whether one has arrived since the first holder began to catch it.
bool sigterm_has_arrived();

}  // namespace shardkit::checkpoint
