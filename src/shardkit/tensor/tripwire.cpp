#include "shardkit/tensor/tripwire.h"

#include <atomic>
#include <mutex>
#include <utility>
#include <vector>

namespace shardkit::tensor {
namespace {

struct Readings {
  std::mutex mutex;
  std::vector<Mark> ends;
  std::atomic<bool> any = false;
};

Readings& readings() {
  static auto* const all = new Readings;  // Never destroyed, since saves may run at exit.
  return *all;
}

template <typename Storage>
constexpr bool kHasMaterializers = requires(Storage storage) { storage.has_materializer(); };

template <typename Storage>
bool has_materializer(const Storage* storage) {
  if constexpr (kHasMaterializers<Storage>) return storage->has_materializer();
  return false;
}

template <typename Storage>
void put_materializer(Storage* storage, void (*function)(Storage*)) {
  if constexpr (kHasMaterializers<Storage>) {
    function ? storage->set_materializer(function) : storage->clear_materializer();
  }
}

}  // namespace

bool has_tripwires() {
  return kHasMaterializers<c10::StorageImpl>;
}

bool set_tripwire(const c10::Storage& storage) {
  if (!has_tripwires()) return false;
  if (is_tripwire_set(storage)) return !storage.device().is_cpu() && is_from_allocator(storage);
  put_materializer<c10::StorageImpl>(storage.unsafeGetStorageImpl(),
                                     [](c10::StorageImpl*) { Reading::wait_for_all(); });
  return true;
}

void clear_tripwire(const c10::Storage& storage) {
  if (readings().any && !storage.device().is_cpu()) return;
  put_materializer<c10::StorageImpl>(storage.unsafeGetStorageImpl(), nullptr);
}

bool is_tripwire_set(const c10::Storage& storage) {
  return has_materializer(storage.unsafeGetStorageImpl());
}

Reading::Reading(Mark end) : end_(std::move(end)) {
  const std::scoped_lock lock(readings().mutex);
  readings().ends.push_back(end_);
  readings().any = true;
}

Reading::~Reading() {
  const std::scoped_lock lock(readings().mutex);
  std::erase(readings().ends, end_);
  readings().any = !readings().ends.empty();
}

void Reading::wait_for_all() {
  if (!readings().any) return;
  std::unique_lock lock(readings().mutex);
  const std::vector<Mark> ends = readings().ends;
  lock.unlock();
  for (const Mark& end : ends) end.wait_on_stream();
}

}  // namespace shardkit::tensor
