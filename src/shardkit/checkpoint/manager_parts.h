#pragma once

#include "shardkit/checkpoint/manager.h"
#include "shardkit/checkpoint/saver.h"
#include "shardkit/store/steps.h"

namespace shardkit::checkpoint {

/// The parts of a Manager's calls, for a front that describes its state itself.
struct ManagerParts {
  static constexpr auto open_newest = &Manager::open_newest;
  static constexpr auto save_task = &Manager::save_task;
  static constexpr auto terminated = &Manager::terminated;
  static constexpr auto has_saved = &Manager::has_saved;
};

}  // namespace shardkit::checkpoint
