#pragma once

#include <chrono>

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

}  // namespace shardkit
