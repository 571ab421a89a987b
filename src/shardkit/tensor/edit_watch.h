#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <cstdint>

namespace shardkit::tensor {

/// Notices that a program has changed a tensor, without reading its values or holding it.
///
/// Version counters see in-place operators. They miss those on `data()`, which makes an alias with
/// a counter of its own, so the watch also notices when such an alias is made. And they miss
/// foreach operators on DTensors and custom kernels, so it can notice who asks for a writable
/// pointer.
class EditWatch {
 public:
  EditWatch() = default;
  EditWatch(const EditWatch&) = delete;
  EditWatch& operator=(const EditWatch&) = delete;
  ~EditWatch() { stop_watching_memory(); }

  /// `outer` is what the program holds, and `local` the plain tensor inside it, or the same. What
  /// it has noticed so far is forgotten.
  void watch(const at::Tensor& outer, const at::Tensor& local);

  /// An in-place operator has run on it.
  [[nodiscard]] bool saw_edit() const;
  /// An alias has been made, through which it may have been edited unseen.
  [[nodiscard]] bool saw_alias() const;

  /// torch 2.11 has no way.
  [[nodiscard]] static bool can_watch_memory();
  /// It takes the storage's one slot for this, so it should not last longer than it must.
  void watch_memory();
  void stop_watching_memory();
  /// Something has asked for a writable pointer while the memory was watched.
  [[nodiscard]] bool saw_write_access() const;

  /// Has the watches on `local` count the edits of `alias`, for as long as that lives.
  static void watch_alias(const at::Tensor& alias, const at::Tensor& local);
  /// Has them see an edit.
  static void report_edit(const at::Tensor& local);

 private:
  /// Torch calls `clone` whenever it makes a shallow copy of the tensor that carries this.
  struct Aliases final : c10::BackendMeta {
    c10::intrusive_ptr<BackendMeta> clone(
        const c10::intrusive_ptr<BackendMeta>& self) const override {
      ++made;
      return self;
    }

    mutable std::atomic<uint32_t> made = 0;
    c10::VariableVersion edits{0};
  };

  static Aliases* aliases_of(const at::Tensor& local);
  [[nodiscard]] uint32_t count_edits() const;

  std::array<c10::VariableVersion, 2> versions_;
  c10::intrusive_ptr<Aliases> aliases_;
  c10::Storage storage_;
  bool watching_memory_ = false;
  bool accessed_ = false;
  uint32_t edits_seen_ = 0;
  uint32_t aliases_seen_ = 0;
};

}  // namespace shardkit::tensor
