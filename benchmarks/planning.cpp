// Runs the real planner on simulated ranks: bench_planning [SAVING_RANKS [LOADING_RANKS]].
//
// The ranks' messages are merged in a binary tree, as between hosts. "save" is what a job would
// wait for, apart from the network and the disk: the slowest chain of describing and merging, then
// one rank's plan and file layout, then the manifest. "all ranks" adds up every rank's describing
// and merging, which here run one after another. "load" is the slowest of a few ranks in opening
// the checkpoint, finding its boxes and checking the heads of the files that hold them.
#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <iostream>

#include "shardkit/format/tree.h"
#include "shardkit/store/folder.h"
#include "shardkit/store/holdings.h"
#include "shardkit/store/save_plan.h"
#include "shardkit/store/source.h"

namespace shardkit::store {
namespace {

using layout::Box;

constexpr int kTensors = 1000;
constexpr int kInnerRanks = 8;

/// Every tensor has a shape of its own, and few divide evenly.
layout::Shape shape_of(int tensor) {
  return {8192 + (37 * tensor), 1024 + (8 * (tensor % 5))};
}

struct Sharding {
  const char* name;
  Box (*box)(int tensor, int rank, int ranks);
};

Box row_shard(int tensor, int rank, int ranks) {
  return layout::chunk(Box::whole(shape_of(tensor)), 0, ranks, rank);
}

Box hybrid_shard(int tensor, int rank, int ranks) {
  return row_shard(tensor, rank % (ranks / kInnerRanks), ranks / kInnerRanks);
}

/// Tensor parallelism within a host, by rows and by columns in turn, and sharding across hosts.
Box mesh_shard(int tensor, int rank, int ranks) {
  const Box part =
      layout::chunk(Box::whole(shape_of(tensor)), tensor % 2, kInnerRanks, rank % kInnerRanks);
  return layout::chunk(part, 0, ranks / kInnerRanks, rank / kInnerRanks);
}

Box replica(int tensor, int /*rank*/, int /*ranks*/) {
  return Box::whole(shape_of(tensor));
}

template <typename Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// Holds the first bytes of files and their sizes, which is all that planning a load reads.
class HeadsOnly final : public io::FileSystem {
 public:
  class File final : public io::ReadableFile {
   public:
    File(std::string head, int64_t size) : head_(std::move(head)), size_(size) {}
    [[nodiscard]] int64_t size() const override { return size_; }
    void read_scattered(int64_t offset, std::span<const io::MutableBytes> buffers) const override {
      for (const io::MutableBytes& buffer : buffers) {
        offset += head_.copy(reinterpret_cast<char*>(buffer.data()), buffer.size(), offset);
      }
    }

   private:
    std::string head_;
    int64_t size_;
  };

  std::map<std::string, File> files;

  std::unique_ptr<io::ReadableFile> open(const std::string& path) override {
    return std::make_unique<File>(files.at(path));
  }
  std::optional<io::FileStatus> status(const std::string& path) override {
    if (!files.contains(path)) return io::FileStatus{.is_folder = true};
    return io::FileStatus{.size = files.at(path).size()};
  }
  bool is_link(const std::string&) override { refuse(); }
  std::unique_ptr<io::WritableFile> create(const std::string&) override { refuse(); }
  std::vector<std::string> list(const std::string&) override { return {}; }
  void rename(const std::string&, const std::string&) override { refuse(); }
  void link(const std::string&, const std::string&) override { refuse(); }
  bool remove(const std::string&) override { refuse(); }
  void make_folder(const std::string&) override { refuse(); }
  void remove_folder_if_empty(const std::string&) override { refuse(); }
  void sync_folder(const std::string&) override { refuse(); }
  std::unique_ptr<io::FileLock> try_lock(const std::string&) override { refuse(); }

 private:
  [[noreturn]] static void refuse() { fail("planning a load only opens and reads files"); }
};

class Simulation {
 public:
  Simulation(const Sharding& sharding, int ranks) : sharding_(sharding), ranks_(ranks) {
    format::Dict model;
    for (int t = 0; t < kTensors; ++t) {
      model.set(concat("model.layers.", t, ".weight"), format::Value::tensor(t));
      snapshot_.tensors.push_back({DType::kFloat32, shape_of(t), {Piece{}}});
    }
    snapshot_.tree = std::move(model);
  }

  void run(int loading_ranks) {
    // Equal trees merge by one comparison at each level, so one rank's share stands for the chain.
    double save = seconds_for([&] {
      SoloChannel channel;
      merged_ = merge_trees(snapshot_, channel);
      names_ = format::name_tensors(merged_.tree);
    });
    const Merged all = merge_ranks(0, ranks_);
    become(0);
    save += all.chain_seconds + seconds_for([&] {
              manifest_.tensors = plan_save(all.message, names_, merged_.leaves, 0, ranks_).tensors;
            });
    manifest_.tree = merged_.tree;
    list_cells();
    save += seconds_for([&] { lay_out_file(0); });

    // Files that no loading rank opens get a record of the same length as the first one's.
    for (const auto& [number, cells] : cells_)
      manifest_.files.emplace(number, manifest_.files.at(0));
    std::string text;
    save += seconds_for([&] { text = format::encode_manifest(manifest_); });

    double load = 0;
    for (const int rank : {0, loading_ranks / 2, loading_ranks - 1}) {
      load = std::max(load, time_load(rank, loading_ranks));
    }
    std::printf("%-12s %8.0f %12.0f %8.0f %12zu %12zu\n", sharding_.name, 1e3 * save,
                1e3 * total_seconds_, 1e3 * load, all.message.size() / 1024, text.size() / 1024);
  }

 private:
  struct Merged {
    std::string message;
    double chain_seconds = 0;
  };

  void become(int rank) {
    for (int t = 0; t < kTensors; ++t)
      snapshot_.tensors[t].pieces[0].box = sharding_.box(t, rank, ranks_);
  }

  Merged merge_ranks(int first, int count) {
    Merged merged;
    double seconds = 0;
    if (count == 1) {
      become(first);
      seconds = seconds_for([&] { merged.message = describe_holdings(merged_.leaves, first); });
    } else {
      const int half = static_cast<int>(std::bit_floor<unsigned>(count - 1));
      const Merged lower = merge_ranks(first, half);
      const Merged higher = merge_ranks(first + half, count - half);
      merged.chain_seconds = std::max(lower.chain_seconds, higher.chain_seconds);
      seconds = seconds_for(
          [&] { merged.message = merge_holdings(lower.message, higher.message, names_); });
    }
    merged.chain_seconds += seconds;
    total_seconds_ += seconds;
    return merged;
  }

  template <typename Visit>
  void for_each_cell(int tensor, const Box& box, const Visit& visit) const {
    int64_t first = 0;
    for (const layout::Grid& grid : manifest_.tensors[tensor].grids) {
      grid.for_each_cell(box, [&](int64_t cell, int64_t file) { visit(first + cell, file); });
      first += grid.cell_count();
    }
  }

  void list_cells() {
    for (int t = 0; t < kTensors; ++t) {
      for_each_cell(t, Box::whole(shape_of(t)),
                    [&](int64_t cell, int64_t file) { cells_[file].push_back({t, cell}); });
    }
  }

  void lay_out_file(int64_t number) {
    const std::string path = data_file_path("/c", 0, number);
    if (disk_.files.contains(path)) return;
    auto head = format::encode_data_file_head(0, number, manifest_.tensors, cells_.at(number));
    manifest_.files[number] = head.record;
    disk_.files.try_emplace(path, std::move(head.bytes), head.record.size);
  }

  double time_load(int rank, int ranks) {
    std::vector<ReadRequest> requests;
    for (int t = 0; t < kTensors; ++t) {
      requests.push_back({static_cast<size_t>(t), row_shard(t, rank, ranks)});
      for_each_cell(t, requests.back().box, [&](int64_t, int64_t file) { lay_out_file(file); });
    }
    const std::string text = format::encode_manifest(manifest_);
    disk_.files.insert_or_assign(manifest_path("/c"), HeadsOnly::File(text, std::ssize(text)));
    return seconds_for([&] { open("/c", disk_)->check(requests); });
  }

  Sharding sharding_;
  int ranks_;
  Snapshot snapshot_;
  MergedTree merged_;
  std::vector<std::string> names_;
  format::Manifest manifest_;
  std::map<int64_t, std::vector<format::CellId>> cells_;
  HeadsOnly disk_;
  double total_seconds_ = 0;
};

void run_planning(int saving_ranks, int loading_ranks) {
  if (saving_ranks < kInnerRanks || saving_ranks % kInnerRanks != 0 || loading_ranks < 1) {
    fail("the saving ranks must be a multiple of ", kInnerRanks, ", and some rank must load");
  }
  std::printf("%d tensors, saved by %d ranks and loaded by rows onto %d\n", kTensors, saving_ranks,
              loading_ranks);
  std::printf("%-12s %8s %12s %8s %12s %12s\n", "sharding", "save ms", "all ranks ms", "load ms",
              "message KiB", "manifest KiB");
  for (const Sharding& sharding :
       {Sharding{"rows", row_shard}, Sharding{"hybrid", hybrid_shard},
        Sharding{"2-D mesh", mesh_shard}, Sharding{"replicated", replica}}) {
    Simulation(sharding, saving_ranks).run(loading_ranks);
  }
}

}  // namespace
}  // namespace shardkit::store

int main(int argc, char** argv) {
  try {
    shardkit::store::run_planning(argc > 1 ? std::stoi(argv[1]) : 4096,
                                  argc > 2 ? std::stoi(argv[2]) : 3000);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "planning: " << error.what() << '\n';
    return 1;
  }
}
