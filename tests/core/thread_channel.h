#pragma once

#include <barrier>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "shardkit/base/channel.h"

namespace shardkit::test {

/// Merges neighbours, then neighbouring pairs, and so on, as a channel between hosts does.
inline std::string fold_as_tree(std::vector<std::string> messages, const Channel::Merge& merge) {
  for (size_t width = 1; width < messages.size(); width *= 2) {
    for (size_t i = 0; i + width < messages.size(); i += 2 * width) {
      messages[i] = merge(messages[i], messages[i + width]);
    }
  }
  return messages.front();
}

/// A channel whose ranks are threads of this process.
class ThreadChannel final : public Channel {
 public:
  struct Meeting {
    explicit Meeting(int size) : messages(size), barrier(size) {}

    std::vector<std::string> messages;
    std::string result;
    std::barrier<> barrier;
  };

  ThreadChannel(Meeting& meeting, int rank)
      : Channel(rank, static_cast<int>(meeting.messages.size())), meeting_(&meeting) {}

 private:
  std::string fold(std::string mine, const Merge& merge) override {
    meeting_->messages[rank()] = std::move(mine);
    meeting_->barrier.arrive_and_wait();
    if (rank() == 0) meeting_->result = fold_as_tree(meeting_->messages, merge);
    meeting_->barrier.arrive_and_wait();
    return meeting_->result;
  }

  Meeting* meeting_;
};

/// Runs `body` on `size` ranks, and returns what each threw, or "" where it returned.
inline std::vector<std::string> errors_on_ranks(int size,
                                                const std::function<void(Channel&)>& body) {
  ThreadChannel::Meeting meeting(size);
  std::vector<std::string> errors(size);
  const auto run = [&](int rank) {
    ThreadChannel channel(meeting, rank);
    try {
      body(channel);
    } catch (const Error& error) {
      errors[rank] = error.what();
    }
  };
  std::vector<std::thread> threads;
  for (int rank = 1; rank < size; ++rank) threads.emplace_back(run, rank);
  run(0);
  for (std::thread& thread : threads) thread.join();
  return errors;
}

}  // namespace shardkit::test
