#pragma once

#include <future>
#include <memory>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <vector>

#include "shardkit/comm/roll_call.h"

namespace shardkit::comm {

using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

/// Owns a Gloo communicator and waits for its operations. Gloo's own waits cannot be interrupted or
/// polled, so a thread does them, and the caller stays free to answer Ctrl-C and roll calls.
class Waiter {
 public:
  using Future = std::shared_future<void>;

  /// `everybody` are those who answer a roll call: the whole mesh.
  Waiter(c10::intrusive_ptr<c10d::Backend> backend, const Peers& everybody);
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter();

  /// Runs `post`, which starts operations. They and their tensors are kept until they end, whether
  /// or not the future is.
  Future start(const std::function<Works(c10d::Backend&)>& post);
  /// Throws PeerError, with the ranks at fault, if one of the operations failed.
  void wait(const Future& future);

 private:
  struct Queue;

  [[noreturn]] void break_off(const std::string& symptom);

  std::shared_ptr<Queue> queue_;
  std::unique_ptr<std::thread> thread_;
  RollCall roll_call_;
  std::string broken_;
  pid_t process_;
};

}  // namespace shardkit::comm
