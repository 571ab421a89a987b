#pragma once

// Streams of any accelerator. On the CPU all work is done at once, and none of this does anything.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>
#include <vector>

namespace shardkit::tensor {

/// What a stream had been given at one moment. Any thread may use it.
class Mark {
 public:
  Mark() = default;
  explicit Mark(c10::Stream stream);
  static Mark of_current_stream(c10::Device device);

  /// Has the current stream wait for it.
  void wait_on_stream() const;
  void wait_on_host() const;
  [[nodiscard]] bool is_done() const;
  bool operator==(const Mark&) const = default;

 private:
  std::shared_ptr<c10::Event> event_;
};

/// A stream for work that is to overlap compute. Memory belongs to the stream that allocated it,
/// and must be kept until that has waited for its other users.
class SideStream {
 public:
  explicit SideStream(c10::Device device);

  /// Later work will come after what the current stream has been given so far.
  void follow() const;
  /// If `work` throws, the current stream has waited for it.
  Mark run(c10::function_ref<void()> work) const;

 private:
  std::optional<c10::Stream> stream_;
};

/// Whether the memory is the device's allocator's own: not lent, or shared copy-on-write.
[[nodiscard]] bool is_from_allocator(const c10::Storage& storage);
/// For such memory: if it is freed, it is not used again until the current stream has caught up.
void keep_for_current_stream(const at::Tensor& tensor);

/// For memory that is allocated, used and freed on whichever stream is current. If that is not
/// always the same one, the streams take turns.
class StreamTurns {
 public:
  explicit StreamTurns(c10::Device device) : device_(device) {}

  void begin();
  void end() noexcept;

 private:
  c10::Device device_;
  std::vector<c10::Stream> streams_;
};

}  // namespace shardkit::tensor
