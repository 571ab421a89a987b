#include "shardkit/comm/environment.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>

#include "shardkit/base/fail.h"

namespace shardkit::comm {
namespace {

struct LauncherVariables {
  const char* rank;
  const char* size;
  const char* local_size;
  const char* local_rank;
  bool is_mpi = false;
};

// Slurm comes last, since the others may run inside its jobs. SLURM_STEP_NUM_TASKS, unlike
// SLURM_NTASKS, is not set for a batch script that runs a program without srun.
constexpr std::array<LauncherVariables, 4> kLaunchers = {{
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_RANK"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK", true},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID", true},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID"},
}};

template <typename Number>
Number number_variable(const char* name, Number least, Number most) {
  const std::string text = environment_variable(name);
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() ||
      !(value >= least && value <= most)) {
    fail("mesh: ", name, " is ", quote(text), " but must be a number from ", least, " to ", most);
  }
  return value;
}

/// The first host of a Slurm list such as "gpu[07-09,12],cpu3".
std::string first_slurm_host(const std::string& list) {
  std::string host;
  for (size_t i = 0; i < list.size() && list[i] != ','; ++i) {
    if (list[i] != '[') {
      host += list[i];
      continue;
    }
    host += list.substr(i + 1, list.find_first_of("-,]", i) - i - 1);
    i = std::min(list.find(']', i), list.size());
  }
  return host;
}

/// Whether the variables of Slurm's step describe these ranks. Inside a job, mpirun starts its
/// daemons on the other hosts as a step, whose variables only the ranks there inherit. `srun
/// --mpi=pmi2` sets MPICH's rank and size, but not its local ones.
bool started_by_srun(const LauncherVariables& launcher) {
  return !launcher.is_mpi || environment_variable(launcher.local_size).empty();
}

std::string master_host(const LauncherVariables& launcher, int size) {
  std::string host = environment_variable("MASTER_ADDR");
  if (!host.empty()) return host;
  if (environment_variable(launcher.local_size) == std::to_string(size)) return "127.0.0.1";
  if (started_by_srun(launcher))
    host = first_slurm_host(environment_variable("SLURM_STEP_NODELIST"));
  if (host.empty()) {
    fail("mesh: ", launcher.size, " is ", size,
         " but MASTER_ADDR is not set; set it to the host of rank 0 on every rank");
  }
  return host;
}

uint16_t master_port(const LauncherVariables& launcher) {
  if (!environment_variable("MASTER_PORT").empty()) {
    return number_variable("MASTER_PORT", 1, 65535);
  }
  // Slurm jobs that share a host must not share a port.
  const std::string job = environment_variable("SLURM_JOB_ID");
  if (job.empty()) return 29500;
  const std::string step = started_by_srun(launcher) ? environment_variable("SLURM_STEP_ID") : "";
  return 20000 + std::hash<std::string>{}(job + '.' + step) % 9000;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int own_device_index(int visible) {
  // The launcher that gave the rank may give no local one, and Slurm beneath it then does.
  const char* variable = nullptr;
  for (const LauncherVariables& launcher : kLaunchers) {
    if (environment_variable(launcher.size).empty()) continue;
    if (!environment_variable(launcher.local_rank).empty()) {
      variable = launcher.local_rank;
      break;
    }
    if (variable == nullptr && !environment_variable(launcher.rank).empty()) {
      variable = launcher.rank;
    }
  }
  return variable == nullptr ? 0 : number_variable(variable, 0, 1 << 20) % std::max(visible, 1);
}

Launch read_launch() {
  for (const LauncherVariables& launcher : kLaunchers) {
    if (environment_variable(launcher.size).empty()) continue;
    const int size = number_variable(launcher.size, 1, 1 << 20);
    if (size == 1) return {};
    return {.rank = number_variable(launcher.rank, 0, size - 1),
            .size = size,
            .master_host = master_host(launcher, size),
            .master_port = master_port(launcher),
            .launcher_hosts_store = environment_variable("TORCHELASTIC_USE_AGENT_STORE") == "True"};
  }
  return {};
}

TransportKind default_transport() {
  const std::string name = environment_variable("SHARDKIT_TRANSPORT");
  if (name.empty() || name == "auto") return TransportKind::kAuto;
  if (name == "shm") return TransportKind::kSharedMemory;
  if (name == "c10d") return TransportKind::kC10d;
  fail("mesh: SHARDKIT_TRANSPORT is ", quote(name), " but must be auto, shm or c10d");
}

std::chrono::milliseconds default_timeout(std::chrono::milliseconds fallback) {
  if (environment_variable("SHARDKIT_TIMEOUT").empty()) return fallback;
  const double seconds = number_variable("SHARDKIT_TIMEOUT", 0.1, 1e6);
  return std::chrono::milliseconds(static_cast<int64_t>(seconds * 1000));
}

Position arrange(int rank, int size, int replicas, int shards) {
  Position position{rank, replicas, shards};
  if (replicas == 0) position.replicas = shards > 0 ? size / shards : 1;
  if (shards == 0) position.shards = size / position.replicas;
  if (position.replicas < 1 || position.shards < 1 ||
      int64_t{position.replicas} * position.shards != size) {
    const auto wish = [](int count) { return count == 0 ? "any" : std::to_string(count); };
    fail("mesh: cannot arrange ", size, size == 1 ? " rank" : " ranks", " as ", wish(replicas),
         " replicas of ", wish(shards), " shards; their product must be the number of ranks");
  }
  return position;
}

}  // namespace shardkit::comm
