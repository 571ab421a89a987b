#include "shardkit/tensor/edit_watch.h"

#include <utility>

#include "shardkit/tensor/tripwire.h"

namespace shardkit::tensor {

bool EditWatch::can_watch_memory() {
  return has_tripwires();
}

void EditWatch::watch_memory() {
  if (!storage_ || (watching_memory_ && is_tripwire_set(storage_))) return;
  watching_memory_ |= set_tripwire(storage_);
}

void EditWatch::stop_watching_memory() {
  accessed_ = saw_write_access();
  if (std::exchange(watching_memory_, false)) clear_tripwire(storage_);
}

bool EditWatch::saw_write_access() const {
  return accessed_ || (watching_memory_ && !is_tripwire_set(storage_));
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
