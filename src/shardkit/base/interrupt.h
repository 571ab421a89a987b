#pragma once

#include <chrono>
#include <functional>

namespace shardkit {

/// How often a blocked call looks for an interrupt or a lost peer.
inline constexpr std::chrono::milliseconds kPollInterval{50};

/// Installs the function that long waits call to learn of Ctrl-C; it throws to end the wait. The
/// Python front sets it once, at import. It may be called on any thread.
void set_interrupt_check(void (*check)());

void check_interrupt();
/// How often it has thrown on this thread.
int interrupts_so_far();

/// `check_interrupt`, at most once a kPollInterval on each thread. For busy loops, since the
/// installed check may have to wait for Python's lock.
void poll_interrupt();

/// While it lives, the waits of this thread for an object store call a function now and then, which
/// may throw.
class WhileWaiting {
 public:
  explicit WhileWaiting(std::function<void()> work);
  WhileWaiting(const WhileWaiting&) = delete;
  WhileWaiting& operator=(const WhileWaiting&) = delete;
  ~WhileWaiting();

  static void call();

 private:
  std::function<void()> work_;
  const WhileWaiting* outer_;
};

}  // namespace shardkit
