#include "shardkit/base/interrupt.h"

#include <atomic>
#include <utility>

namespace shardkit {
namespace {

std::atomic<void (*)()> installed_check = nullptr;
thread_local int interrupts = 0;
thread_local const WhileWaiting* innermost = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) {
  installed_check = check;
}

void check_interrupt() {
  try {
    if (const auto check = installed_check.load()) check();
  } catch (...) {
    ++interrupts;
    throw;
  }
}

int interrupts_so_far() {
  return interrupts;
}

void poll_interrupt() {
  thread_local std::chrono::steady_clock::time_point due;
  if (std::chrono::steady_clock::now() < due) return;
  check_interrupt();
  due = std::chrono::steady_clock::now() + kPollInterval;
}

WhileWaiting::WhileWaiting(std::function<void()> work)
    : work_(std::move(work)), outer_(std::exchange(innermost, this)) {}

WhileWaiting::~WhileWaiting() {
  innermost = outer_;
}

void WhileWaiting::call() {
  if (innermost != nullptr) innermost->work_();
}

}  // namespace shardkit
