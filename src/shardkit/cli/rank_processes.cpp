#include "shardkit/cli/rank_processes.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <set>

#include "shardkit/base/fail.h"

namespace shardkit::cli {
namespace {

/// Hears of each process group as +id when it starts and -id when it is empty. The socket closes
/// however the launcher dies.
[[noreturn]] void guard_groups(int socket) {
  setsid();
  std::set<pid_t> groups;
  for (pid_t message = 0; recv(socket, &message, sizeof message, 0) == sizeof message;) {
    if (message > 0) {
      groups.insert(message);
    } else {
      groups.erase(-message);
    }
  }
  for (const pid_t group : groups) kill(-group, SIGKILL);
  _exit(0);
}

}  // namespace

RankProcesses::RankProcesses() {
  // Orphans of a rank become our children, so we hear when the last process of a group ends.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail_errno("cannot make a socket");
  }
  guard_ = fork();
  if (guard_ < 0) fail_errno("cannot start a process");
  if (guard_ == 0) {
    close(ends[0]);
    guard_groups(ends[1]);
  }
  close(ends[1]);
  guard_socket_ = ends[0];
}

RankProcesses::~RankProcesses() {
  for (const Rank& rank : ranks_) {
    if (rank.ended) continue;
    kill(-rank.pid, SIGKILL);
    waitpid(rank.pid, nullptr, 0);
  }
  if (guard_ != 0) {
    kill(guard_, SIGKILL);
    waitpid(guard_, nullptr, 0);
  }
  close(guard_socket_);
}

int RankProcesses::start(std::vector<std::string> command, const sigset_t& mask) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  // A successful exec closes this pipe; a failed one writes its reason there.
  std::array<int, 2> report{};
  if (pipe2(report.data(), O_CLOEXEC) != 0) fail_errno("cannot make a pipe");
  const pid_t launcher = getpid();
  const pid_t pid = fork();
  if (pid < 0) fail_errno(concat("cannot start rank ", ranks_.size()));
  if (pid == 0) {
    setsid();
    tell_guard(getpid());
    // The kernel's promise covers the case where the guard is killed along with the launcher.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher) _exit(1);
    sigprocmask(SIG_SETMASK, &mask, nullptr);
    execvp(arguments[0], arguments.data());
    const int reason = errno;
    _exit(write(report[1], &reason, sizeof reason) < 0 ? 1 : 127);
  }
  ranks_.push_back({.pid = pid});
  close(report[1]);
  int reason = 0;
  if (read(report[0], &reason, sizeof reason) != sizeof reason) reason = 0;
  close(report[0]);
  return reason;
}

void RankProcesses::send(int signal) const {
  for (const Rank& rank : ranks_) {
    if (!rank.group_empty) kill(-rank.pid, signal);
  }
}

std::vector<RankExit> RankProcesses::collect(pid_t first) {
  std::vector<RankExit> exits;
  const auto reap = [&](pid_t which) {
    int wait_status = 0;
    const pid_t pid = waitpid(which, &wait_status, WNOHANG);
    if (pid <= 0) return false;
    if (const auto exit = note_exit(pid, wait_status)) exits.push_back(*exit);
    return true;
  };
  if (first > 0) reap(first);
  while (reap(-1)) {
  }
  for (Rank& rank : ranks_) {
    if (rank.ended && !rank.group_empty && kill(-rank.pid, 0) != 0) {
      rank.group_empty = true;
      tell_guard(-rank.pid);
    }
  }
  return exits;
}

std::vector<int> RankProcesses::running() const {
  std::vector<int> found;
  for (size_t i = 0; i < ranks_.size(); ++i) {
    if (!ranks_[i].ended) found.push_back(static_cast<int>(i));
  }
  return found;
}

std::vector<int> RankProcesses::remaining() const {
  std::vector<int> found;
  for (size_t i = 0; i < ranks_.size(); ++i) {
    if (!ranks_[i].group_empty) found.push_back(static_cast<int>(i));
  }
  return found;
}

void RankProcesses::tell_guard(pid_t message) const {
  ::send(guard_socket_, &message, sizeof message, MSG_NOSIGNAL);
}

std::optional<RankExit> RankProcesses::note_exit(pid_t pid, int wait_status) {
  if (pid == guard_) guard_ = 0;
  for (size_t i = 0; i < ranks_.size(); ++i) {
    if (ranks_[i].pid == pid && !ranks_[i].ended) {
      ranks_[i].ended = true;
      return RankExit{.rank = static_cast<int>(i), .wait_status = wait_status};
    }
  }
  return std::nullopt;
}

}  // namespace shardkit::cli
