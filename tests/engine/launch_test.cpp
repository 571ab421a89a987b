// What a rank makes of its launcher's variables.
#include <gtest/gtest.h>

#include <cstdlib>
#include <map>
#include <string>

#include "shardkit/base/error.h"
#include "shardkit/comm/environment.h"

namespace shardkit::testing {
namespace {

using Variables = std::map<std::string, std::string>;

/// Puts another launcher in the place of the real one while it lives.
class PretendedLauncher {
 public:
  explicit PretendedLauncher(Variables variables) {
    variables.insert({{"RANK", ""}, {"WORLD_SIZE", ""}, {"LOCAL_RANK", ""}});
    variables.insert({{"LOCAL_WORLD_SIZE", ""}, {"MASTER_ADDR", ""}, {"MASTER_PORT", ""}});
    for (const auto& [name, value] : variables) {
      before_[name] = comm::environment_variable(name.c_str());
      setenv(name.c_str(), value.c_str(), 1);
    }
  }
  PretendedLauncher(const PretendedLauncher&) = delete;
  PretendedLauncher& operator=(const PretendedLauncher&) = delete;
  ~PretendedLauncher() {
    for (const auto& [name, value] : before_) setenv(name.c_str(), value.c_str(), 1);
  }

 private:
  Variables before_;
};

Variables in_slurm_step(const std::string& step, Variables variables) {
  variables.insert({{"SLURM_JOB_ID", "81"},
                    {"SLURM_STEP_ID", step},
                    {"SLURM_STEP_NUM_TASKS", "8"},
                    {"SLURM_STEP_NODELIST", "gpu[07-08]"},
                    {"SLURM_PROCID", "5"},
                    {"SLURM_LOCALID", "2"}});
  return variables;
}

comm::Launch launch_under(const Variables& variables) {
  const PretendedLauncher launcher(variables);
  return comm::read_launch();
}

int device_under(const Variables& variables, int visible) {
  const PretendedLauncher launcher(variables);
  return comm::own_device_index(visible);
}

TEST(Launchers, SrunWithPmi2) {
  const Variables pmi{{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}};
  const comm::Launch launch = launch_under(in_slurm_step("0", pmi));
  EXPECT_EQ(launch.rank, 5);
  EXPECT_EQ(launch.master_host, "gpu07");
  EXPECT_NE(launch.master_port, launch_under(in_slurm_step("1", pmi)).master_port);
  EXPECT_EQ(device_under(in_slurm_step("0", pmi), 4), 2);
}

TEST(Launchers, ARankTakesAGpuThatItCanSee) {
  EXPECT_EQ(device_under(in_slurm_step("0", {}), 1), 0);
  const Variables torchrun{{"RANK", "7"}, {"WORLD_SIZE", "12"}, {"LOCAL_RANK", "1"}};
  EXPECT_EQ(device_under(in_slurm_step("0", torchrun), 4), 1);
  EXPECT_EQ(device_under({{"RANK", "7"}, {"WORLD_SIZE", "8"}}, 4), 3);
  EXPECT_EQ(device_under({}, 4), 0);
}

TEST(Launchers, MpirunInASlurmJobTakesNothingFromTheStepOfItsDaemons) {
  Variables mpirun{{"OMPI_COMM_WORLD_RANK", "5"},
                   {"OMPI_COMM_WORLD_SIZE", "8"},
                   {"OMPI_COMM_WORLD_LOCAL_SIZE", "4"},
                   {"SLURM_JOB_ID", "81"}};
  EXPECT_THROW(launch_under(in_slurm_step("0", mpirun)), Error);
  mpirun["MASTER_ADDR"] = "gpu06";
  EXPECT_EQ(launch_under(in_slurm_step("0", mpirun)).master_port, launch_under(mpirun).master_port);
}

}  // namespace
}  // namespace shardkit::testing
