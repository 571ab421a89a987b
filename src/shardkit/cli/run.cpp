#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>

#include "shardkit/base/fail.h"
#include "shardkit/cli/commands.h"
#include "shardkit/cli/rank_processes.h"

namespace shardkit::cli {
namespace {

/// After a rank fails: the time for the others to print their own error.
constexpr std::chrono::seconds kTimeToReport{2};
/// The same in a job that was sent SIGTERM, where the others may be finishing a last checkpoint.
constexpr std::chrono::seconds kTimeToSave{30};
constexpr std::chrono::seconds kTimeToDie{3};

int free_port() {
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (probe < 0 || bind(probe, generic, size) != 0 || getsockname(probe, generic, &size) != 0) {
    fail_errno("cannot find a free port");
  }
  close(probe);
  return ntohs(address.sin_port);
}

/// The cores that this process may run on, or a container's quota if that is less.
int64_t usable_cores() {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : sysconf(_SC_NPROCESSORS_ONLN);
  int64_t quota = 0;
  int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0) {
    cores = std::min(cores, quota / period);
  }
  return cores;
}

void set_variable(const char* name, int64_t value) {
  setenv(name, std::to_string(value).c_str(), 1);
}

void describe_job(int ranks) {
  set_variable("WORLD_SIZE", ranks);
  set_variable("LOCAL_WORLD_SIZE", ranks);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  set_variable("MASTER_PORT", free_port());
  // Inherited from an enclosing torchrun, this would tell rank 0 not to serve the port.
  unsetenv("TORCHELASTIC_USE_AGENT_STORE");
  const char* threads = getenv("OMP_NUM_THREADS");
  if (threads == nullptr || *threads == '\0') {
    set_variable("OMP_NUM_THREADS", std::max<int64_t>(1, usable_cores() / ranks));
  }
}

/// One write, so that the ranks' output cannot land inside the line.
template <typename... Parts>
void announce(const Parts&... parts) {
  std::cerr << concat("shardkit: run: ", parts..., "\n");
}

sigset_t supervised_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal :
       {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGWINCH}) {
    sigaddset(&signals, signal);
  }
  return signals;
}

/// Passes signals on to the ranks and, once one has failed, winds the job down.
class Supervisor {
 public:
  explicit Supervisor(RankProcesses& processes) : processes_(processes) {}

  int wait() {
    const sigset_t signals = supervised_signals();
    while (!finished()) {
      siginfo_t info{};
      const timespec tick{.tv_sec = 0, .tv_nsec = 100'000'000};
      const int signal = phase_ == Phase::kRunning ? sigwaitinfo(&signals, &info)
                                                   : sigtimedwait(&signals, &info, &tick);
      if (signal > 0 && signal != SIGCHLD) pass_on(signal);
      // Of several pending SIGCHLDs the kernel keeps the earliest, which names the first failure.
      for (const RankExit& exit : processes_.collect(signal == SIGCHLD ? info.si_pid : 0)) {
        note(exit);
      }
      if (phase_ != Phase::kRunning && Clock::now() >= deadline_ && !finished()) escalate();
    }
    return status_;
  }

  /// Not if the job was asked to end, or a rank of it could not be killed.
  [[nodiscard]] bool may_restart() const { return !interrupted_ && phase_ != Phase::kAbandoned; }

 private:
  using Clock = std::chrono::steady_clock;
  enum class Phase : uint8_t { kRunning, kFailed, kTerminated, kKilled, kAbandoned };

  [[nodiscard]] bool finished() const {
    if (phase_ == Phase::kRunning) return processes_.running().empty();
    return phase_ == Phase::kAbandoned || processes_.remaining().empty();
  }

  void enter(Phase phase, std::chrono::seconds patience) {
    phase_ = phase;
    deadline_ = Clock::now() + patience;
  }

  void pass_on(int signal) {
    if (signal == SIGTSTP) {
      // The kernel drops SIGTSTP for a group whose parent is in another session.
      processes_.send(SIGSTOP);
      raise(SIGSTOP);
      return;
    }
    processes_.send(signal);
    const bool ends = signal == SIGTERM || signal == SIGINT || signal == SIGHUP;
    if (ends) processes_.send(SIGCONT);
    if (ends || signal == SIGQUIT) interrupted_ = true;
    if (signal == SIGTERM) asked_to_end_ = true;
  }

  void note(const RankExit& exit) {
    if (exit.wait_status == 0 || phase_ != Phase::kRunning) return;
    if (WIFSIGNALED(exit.wait_status)) {
      const int signal = WTERMSIG(exit.wait_status);
      announce("rank ", exit.rank, " was killed by signal ", signal, " (", strsignal(signal), ")");
      status_ = 128 + signal;
    } else {
      status_ = WEXITSTATUS(exit.wait_status);
      announce("rank ", exit.rank, " exited with code ", status_);
    }
    enter(Phase::kFailed, asked_to_end_ ? kTimeToSave : kTimeToReport);
  }

  void escalate() {
    const std::string ranks = name_ranks(processes_.remaining());
    if (phase_ == Phase::kFailed) {
      announce("stopping ", ranks);
      processes_.send(SIGTERM);
      processes_.send(SIGCONT);  // A stopped process handles no signal.
      enter(Phase::kTerminated, kTimeToDie);
    } else if (phase_ == Phase::kTerminated) {
      announce("killing ", ranks);
      processes_.send(SIGKILL);
      enter(Phase::kKilled, kTimeToDie);
    } else {
      phase_ = Phase::kAbandoned;
    }
  }

  RankProcesses& processes_;
  Phase phase_ = Phase::kRunning;
  Clock::time_point deadline_;
  bool asked_to_end_ = false;
  bool interrupted_ = false;
  int status_ = 0;
};

/// Returns 0, or the status for a program that cannot be run.
int start_ranks(RankProcesses& processes, int ranks, const std::vector<std::string>& command,
                const sigset_t& mask) {
  for (int rank = 0; rank < ranks; ++rank) {
    set_variable("RANK", rank);
    set_variable("LOCAL_RANK", rank);
    if (const int reason = processes.start(command, mask); reason != 0) {
      const std::string& program = command.front();
      announce("cannot run ", quote(program), ": ", std::strerror(reason),
               program.ends_with(".py") ? "; put the Python interpreter before a script" : "");
      return reason == ENOENT ? 127 : 126;
    }
  }
  return 0;
}

}  // namespace

int run(int ranks, int max_restarts, const std::vector<std::string>& command) {
  // If our parent ignored SIGCHLD, the kernel would discard the ranks' exit statuses.
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t blocked = supervised_signals();
  sigaddset(&blocked, SIGPIPE);
  sigset_t original;
  sigprocmask(SIG_BLOCK, &blocked, &original);

  for (int restarts = 0;; ++restarts) {
    describe_job(ranks);
    set_variable("SHARDKIT_RESTART_COUNT", restarts);
    RankProcesses processes;
    if (const int status = start_ranks(processes, ranks, command, original); status != 0)
      return status;
    Supervisor supervisor(processes);
    const int status = supervisor.wait();
    if (status == 0 || restarts == max_restarts || !supervisor.may_restart()) return status;
    announce("restart ", restarts + 1, " of ", max_restarts);
  }
}

}  // namespace shardkit::cli
