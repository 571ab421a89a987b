#pragma once

#include <sys/types.h>

#include <csignal>
#include <optional>
#include <string>
#include <vector>

namespace shardkit::cli {

/// How a rank ended.
struct RankExit {
  int rank = 0;
  int wait_status = 0;
};

/// Owns the processes of a job's ranks. For a program with one thread, which has no other children.
///
/// Each rank leads a session of its own. So a terminal's signals reach it only through `send`, and
/// `send` also reaches what the rank has started, such as the trainer behind a wrapper script. If
/// this process is killed, a guard process kills every rank's process group.
class RankProcesses {
 public:
  RankProcesses();
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  /// Kills the ranks that still run, and waits for them.
  ~RankProcesses();

  /// Starts the next rank with this process's environment and the signal mask `mask`. Returns 0, or
  /// the `errno` that says why the program could not be run.
  [[nodiscard]] int start(std::vector<std::string> command, const sigset_t& mask);

  void send(int signal) const;

  /// The ranks that have ended since the last call, beginning with process `first` if it has.
  std::vector<RankExit> collect(pid_t first);

  /// The ranks whose own process has not ended.
  [[nodiscard]] std::vector<int> running() const;

  /// The ranks that still have any process in their group.
  [[nodiscard]] std::vector<int> remaining() const;

 private:
  struct Rank {
    pid_t pid = 0;
    bool ended = false;
    bool group_empty = false;  // From then on, `pid` may be someone else's.
  };

  void tell_guard(pid_t message) const;
  std::optional<RankExit> note_exit(pid_t pid, int wait_status);

  std::vector<Rank> ranks_;
  pid_t guard_ = 0;
  int guard_socket_ = -1;
};

}  // namespace shardkit::cli
