#include "shardkit/store/watched_files.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "shardkit/base/interrupt.h"

namespace shardkit::store {
namespace {

/// A disk that is slow but answers in the end should not cost the save.
constexpr int kTimeoutsUntilStalled = 3;

std::chrono::milliseconds time_between_reports(std::chrono::milliseconds timeout) {
  return std::min<std::chrono::milliseconds>(timeout / 8, std::chrono::milliseconds(250));
}

}  // namespace

struct WatchedFiles::Worker {
  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return closed || next.valid(); });
      if (!next.valid()) return;
      std::packaged_task<void()> task = std::move(next);
      lock.unlock();
      task();
      task = {};
      lock.lock();
    }
  }

  std::mutex mutex;  ///< Guards `next` and `closed`.
  std::condition_variable changed;
  std::packaged_task<void()> next;
  bool closed = false;
  std::atomic<bool> abandoned = false;
  std::thread thread;
};

template <typename Call>
auto WatchedFiles::run(const std::string& path, Call call) {
  const auto result = std::make_shared<decltype(call())>();
  run_on_worker(path, [result, call = std::move(call)] { *result = call(); });
  return std::move(*result);
}

/// A file of the real file system, which an operation that was left behind may still be using.
template <typename File>
class WatchedFiles::Handle : public File {
 public:
  Handle(WatchedFiles& watch, std::string path, std::shared_ptr<File> file)
      : watch_(&watch), path_(std::move(path)), file_(std::move(file)) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() override { watch_->close(path_, std::move(file_)); }

 protected:
  [[nodiscard]] const File& file() const { return *file_; }

  template <typename Call>
  void use(Call call) const {
    watch_->run_on_worker(path_, [file = file_, call = std::move(call)] { call(*file); });
  }

 private:
  WatchedFiles* watch_;
  std::string path_;
  std::shared_ptr<File> file_;
};

class WatchedFiles::Reader final : public Handle<io::ReadableFile> {
 public:
  using Handle::Handle;

  [[nodiscard]] int64_t size() const override { return file().size(); }

  void read_scattered(int64_t offset, std::span<const io::MutableBytes> buffers) const override {
    size_t total = 0;
    for (const io::MutableBytes& buffer : buffers) total += buffer.size();
    io::Bytes rest = read_to_own_memory(offset, total);
    for (const io::MutableBytes& buffer : buffers) {
      std::ranges::copy(rest.first(buffer.size()), buffer.begin());
      rest = rest.subspan(buffer.size());
    }
  }

  void inspect(int64_t offset, int64_t length,
               const std::function<void(io::Bytes)>& look) const override {
    look(read_to_own_memory(offset, length));
  }

 private:
  /// A read that ends late must not write to memory that the caller has freed.
  [[nodiscard]] io::Bytes read_to_own_memory(int64_t offset, size_t size) const {
    use([memory = memory_, offset, size](const io::ReadableFile& file) {
      if (memory->size() < size) memory->resize(size);
      file.read(offset, std::span(*memory).first(size));
    });
    return std::span(*memory_).first(size);
  }

  std::shared_ptr<std::vector<std::byte>> memory_ = std::make_shared<std::vector<std::byte>>();
};

class WatchedFiles::Writer final : public Handle<io::WritableFile> {
 public:
  using Handle::Handle;

  // The bytes are not copied. Only the kernel reads them, and after a stall the file is of no use.
  void append_gathered(std::span<const io::Bytes> buffers) override {
    use([list = std::vector(buffers.begin(), buffers.end())](io::WritableFile& file) {
      file.append_gathered(list);
    });
  }

  void sync_and_close() override {
    use([](io::WritableFile& file) { file.sync_and_close(); });
  }
};

class WatchedFiles::Lock final : public Handle<io::FileLock> {
 public:
  using Handle::Handle;

  void write_and_sync(io::Bytes contents) override {
    use([copy = std::vector(contents.begin(), contents.end())](io::FileLock& lock) {
      lock.write_and_sync(copy);
    });
  }
};

WatchedFiles::WatchedFiles(io::FileSystem& files, Channel& channel,
                           std::chrono::milliseconds timeout)
    : files_(&files), channel_(&channel), timeout_(timeout) {
  if (channel.size() == 1 || timeout.count() == 0) return;
  worker_ = std::make_shared<Worker>();
  worker_->thread = std::thread([worker = worker_] { worker->serve(); });
}

WatchedFiles::~WatchedFiles() {
  if (!worker_) return;
  {
    const std::scoped_lock lock(worker_->mutex);
    worker_->closed = true;
  }
  worker_->changed.notify_one();
  stall_.empty() ? worker_->thread.join() : worker_->thread.detach();
}

WatchedFiles::Ranks WatchedFiles::report(bool at_work) {
  const auto merge = [](std::string_view lower, std::string_view higher) {
    return std::string(lower == higher ? lower : "both");
  };
  std::string states = "both";
  try {
    if (!operation_.empty() && !lost_contact_)
      states = channel_->combine(operation_, at_work ? "working" : "waiting", merge);
  } catch (...) {
    lost_contact_ = std::current_exception();
  }
  next_report_ = Clock::now() + time_between_reports(timeout_);
  return {.any_at_work = states != "waiting", .any_waiting = states != "working"};
}

void WatchedFiles::fail_together(std::string_view operation, const std::function<void()>& work) {
  if (!worker_) return channel_->fail_together(operation, work);
  const auto work_and_wait = [&] {
    std::exception_ptr failure;
    operation_ = operation;
    next_report_ = Clock::now() + time_between_reports(timeout_);
    try {
      const WhileWaiting reporting([&] {
        if (Clock::now() >= next_report_) report(/*at_work=*/true);
        if (lost_contact_) fail_inconclusive("another rank cannot be reached");
      });
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    while (!lost_contact_ && report(/*at_work=*/false).any_at_work) continue;
    operation_ = {};
    if (lost_contact_) throw PeerError("no agreement can follow");
    if (failure) std::rethrow_exception(failure);
  };
  try {
    channel_->fail_together(operation, work_and_wait);
  } catch (const PeerError&) {
    if (lost_contact_) std::rethrow_exception(lost_contact_);
    throw;
  }
}

void WatchedFiles::run_on_worker(const std::string& path, std::function<void()> call) {
  if (is_passed_on(path)) return call();
  // Callers take most errors for damage, so `fail_together` is left to throw the real one.
  if (lost_contact_ && !operation_.empty()) fail_inconclusive("another rank cannot be reached");
  if (!stall_.empty()) fail_inconclusive(stall_);
  std::packaged_task<void()> task(std::move(call));
  std::future<void> done = task.get_future();
  {
    const std::scoped_lock lock(worker_->mutex);
    worker_->next = std::move(task);
  }
  worker_->changed.notify_one();

  // The time counts only while others wait: a disk that is slow for all harms no channel.
  for (Clock::time_point since = Clock::now();;) {
    const bool ended = done.wait_until(next_report_) == std::future_status::ready;
    if (Clock::now() >= next_report_ && !report(/*at_work=*/true).any_waiting) since = Clock::now();
    if (ended) return done.get();
    if (Clock::now() < since + (kTimeoutsUntilStalled * timeout_)) continue;
    worker_->abandoned = true;
    stall_ = concat("the disk did not answer for ", quote(path), " within ",
                    std::chrono::duration<double>(kTimeoutsUntilStalled * timeout_).count(),
                    " s, which is ", kTimeoutsUntilStalled, " times the timeout");
    fail_inconclusive(stall_);
  }
}

void WatchedFiles::close(const std::string& path, std::shared_ptr<void> file) {
  const auto slot = std::make_shared<std::shared_ptr<void>>(std::move(file));
  if (!stall_.empty()) {
    // A lock must go at once, so that the next save can cancel a commit that is stuck.
    std::thread([slot] { slot->reset(); }).detach();
    return;
  }
  try {
    run_on_worker(path, [slot] { slot->reset(); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next operation reports the stall
  }
}

std::unique_ptr<io::ReadableFile> WatchedFiles::open(const std::string& path) {
  auto file = run(path, [files = files_, path] { return files->open(path); });
  if (is_passed_on(path)) return file;
  return std::make_unique<Reader>(*this, path, std::move(file));
}

std::unique_ptr<io::WritableFile> WatchedFiles::create(const std::string& path) {
  if (is_passed_on(path)) return files_->create(path);
  auto file = run(path, [files = files_, path, worker = worker_.get()] {
    std::unique_ptr<io::WritableFile> made = files->create(path);
    // The failed save has been cleared away by now, and nothing would show whose file this is.
    if (worker->abandoned) files->remove(path);
    return made;
  });
  return std::make_unique<Writer>(*this, path, std::move(file));
}

std::unique_ptr<io::FileLock> WatchedFiles::try_lock(const std::string& path) {
  auto lock = run(path, [files = files_, path] { return files->try_lock(path); });
  if (!worker_ || !lock) return lock;
  return std::make_unique<Lock>(*this, path, std::move(lock));
}

std::optional<io::FileStatus> WatchedFiles::status(const std::string& path) {
  return run(path, [files = files_, path] { return files->status(path); });
}

bool WatchedFiles::is_link(const std::string& path) {
  return run(path, [files = files_, path] { return files->is_link(path); });
}

std::vector<std::string> WatchedFiles::list(const std::string& folder) {
  return run(folder, [files = files_, folder] { return files->list(folder); });
}

void WatchedFiles::rename(const std::string& from, const std::string& to) {
  run_on_worker(from, [files = files_, from, to] { files->rename(from, to); });
}

void WatchedFiles::link(const std::string& from, const std::string& to) {
  run_on_worker(from, [files = files_, from, to] { files->link(from, to); });
}

bool WatchedFiles::remove(const std::string& path) {
  return run(path, [files = files_, path] { return files->remove(path); });
}

void WatchedFiles::make_folder(const std::string& path) {
  run_on_worker(path, [files = files_, path] { files->make_folder(path); });
}

void WatchedFiles::remove_folder_if_empty(const std::string& path) {
  run_on_worker(path, [files = files_, path] { files->remove_folder_if_empty(path); });
}

void WatchedFiles::sync_folder(const std::string& path) {
  run_on_worker(path, [files = files_, path] { files->sync_folder(path); });
}

}  // namespace shardkit::store
