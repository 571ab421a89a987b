#include "shardkit/checkpoint/sigterm.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

#include "shardkit/checkpoint/manager.h"

namespace shardkit::checkpoint {
namespace {

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables)
std::atomic<bool> sigterm_arrived = false;
std::atomic<pid_t> sigterm_catcher = 0;
std::atomic<pid_t> heeded_sender = 0;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

void note_sigterm(int /*signal*/) {
  sigterm_arrived = true;
  if (getpid() == sigterm_catcher) return;
  // A forked child, such as a loader's worker, must still end when it is told to.
  std::signal(SIGTERM, SIG_DFL);
  std::raise(SIGTERM);
}

void exit_if_heeded(int /*signal*/, siginfo_t* info, void* /*context*/) {
  // With success, as PyTorch's workers do: its loader reports any other end as a failure.
  if (info->si_pid == heeded_sender) _exit(0);
}

}  // namespace

std::shared_ptr<void> catch_sigterm() {
  static std::mutex mutex;
  static std::weak_ptr<void> installed;
  const std::scoped_lock lock(mutex);
  if (auto handler = installed.lock()) return handler;
  struct sigaction action{};
  action.sa_handler = note_sigterm;
  action.sa_flags = SA_RESTART;
  sigterm_arrived = false;
  sigterm_catcher = getpid();
  const std::shared_ptr<struct sigaction> previous(new struct sigaction(),
                                                   [](struct sigaction* old) {
                                                     sigaction(SIGTERM, old, nullptr);
                                                     delete old;
                                                   });
  sigaction(SIGTERM, &action, previous.get());
  installed = previous;
  return previous;
}

bool sigterm_has_arrived() {
  return sigterm_arrived;
}

void heed_sigterm_only_from(pid_t owner) {
  heeded_sender = owner;
  struct sigaction action{};
  action.sa_sigaction = exit_if_heeded;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace shardkit::checkpoint
