#include "shardkit/tensor/edit_watch.h"

#include <utility>

namespace shardkit::tensor {
namespace {

// A storage calls its materializer before it gives out a writable pointer, and then forgets it.

template <typename Storage>
constexpr bool kHasMaterializers = requires(Storage storage) { storage.has_materializer(); };

template <typename Storage>
bool has_materializer(const Storage* storage) {
  if constexpr (kHasMaterializers<Storage>) return storage->has_materializer();
  return true;
}

template <typename Storage>
void set_tripwire(Storage* storage, bool set) {
  if constexpr (kHasMaterializers<Storage>) {
    set ? storage->set_materializer([](Storage*) {}) : storage->clear_materializer();
  }
}

}  // namespace

bool EditWatch::can_watch_memory() {
  return kHasMaterializers<c10::StorageImpl>;
}

void EditWatch::watch_memory() {
  if (!storage_ || has_materializer(storage_.unsafeGetStorageImpl())) return;
  set_tripwire(storage_.unsafeGetStorageImpl(), true);
  watching_memory_ = true;
}

void EditWatch::stop_watching_memory() {
  accessed_ = saw_write_access();
  if (std::exchange(watching_memory_, false)) set_tripwire(storage_.unsafeGetStorageImpl(), false);
}

bool EditWatch::saw_write_access() const {
  return accessed_ || (watching_memory_ && !has_materializer(storage_.unsafeGetStorageImpl()));
}

EditWatch::Aliases* EditWatch::aliases_of(const at::Tensor& local) {
  return dynamic_cast<Aliases*>(local.unsafeGetTensorImpl()->get_backend_meta());
}

void EditWatch::watch(const at::Tensor& outer, const at::Tensor& local) {
  stop_watching_memory();
  accessed_ = false;
  storage_ = local.storage();
  versions_ = {outer.unsafeGetTensorImpl()->version_counter(),
               local.unsafeGetTensorImpl()->version_counter()};
  if (Aliases* found = aliases_of(local); found == nullptr) {
    aliases_ = c10::make_intrusive<Aliases>();
    local.unsafeGetTensorImpl()->set_backend_meta(aliases_);
  } else if (found != aliases_.get()) {
    aliases_ = c10::intrusive_ptr<Aliases>::reclaim_copy(found);
  }
  edits_seen_ = count_edits();
  aliases_seen_ = aliases_->made;
}

uint32_t EditWatch::count_edits() const {
  uint32_t edits = aliases_ ? aliases_->edits.current_version() : 0;
  for (const c10::VariableVersion& version : versions_) {
    if (version.enabled()) edits += version.current_version();
  }
  return edits;
}

bool EditWatch::saw_edit() const {
  return count_edits() != edits_seen_;
}

bool EditWatch::saw_alias() const {
  return aliases_ && aliases_->made != aliases_seen_;
}

void EditWatch::watch_alias(const at::Tensor& alias, const at::Tensor& local) {
  const Aliases* aliases = aliases_of(local);
  if (aliases == nullptr || alias.is_inference()) return;
  alias.unsafeGetTensorImpl()->set_version_counter(aliases->edits);
}

void EditWatch::report_edit(const at::Tensor& local) {
  if (Aliases* aliases = aliases_of(local)) aliases->edits.bump();
}

}  // namespace shardkit::tensor
