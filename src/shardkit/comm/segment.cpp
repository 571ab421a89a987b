#include "shardkit/comm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>

namespace shardkit::comm {

size_t page_size() {
  static const auto size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

Segment::Segment(size_t bytes)
    : fd_(memfd_create("shardkit", MFD_CLOEXEC)), bytes_(std::max<size_t>(bytes, 1)) {
  if (fd_ < 0) fail_errno("cannot create shared memory");
  if (ftruncate(fd_, static_cast<off_t>(bytes_)) != 0) {
    close(fd_);
    fail_errno(concat("cannot create ", bytes, " bytes of shared memory"));
  }
}

Segment::Segment(const std::string& address, size_t bytes)
    : fd_(open(address.c_str(), O_RDWR | O_CLOEXEC)), bytes_(std::max<size_t>(bytes, 1)) {
  if (fd_ < 0) fail_errno(concat("cannot open the shared memory at ", address));
  struct stat status{};
  if (fstat(fd_, &status) != 0 || static_cast<size_t>(status.st_size) != bytes_) {
    close(fd_);
    fail("the shared memory at ", address, " does not have ", bytes_, " bytes");
  }
}

Segment::~Segment() {
  close(fd_);
}

std::unique_ptr<Segment> Segment::share(Channel& channel, std::string_view operation,
                                        size_t bytes) {
  std::unique_ptr<Segment> segment;
  channel.together(operation, [&] {
    if (channel.rank() == 0) segment = std::make_unique<Segment>(bytes);
  });
  const std::string address = channel.broadcast(operation, segment ? segment->address() : "");
  channel.together(operation, [&] {
    if (!segment) segment = std::make_unique<Segment>(address, bytes);
  });
  return segment;
}

std::string Segment::address() const {
  return concat("/proc/", getpid(), "/fd/", fd_);
}

std::shared_ptr<std::byte> Segment::map() const {
  return map_with(MAP_SHARED);
}

std::shared_ptr<std::byte> Segment::map_copy_on_write() const {
  return map_with(MAP_PRIVATE | MAP_NORESERVE);
}

std::shared_ptr<std::byte> Segment::map_with(int flags) const {
  void* data = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, flags, fd_, 0);
  if (data == MAP_FAILED) fail_errno(concat("cannot map ", bytes_, " bytes of shared memory"));
  return {static_cast<std::byte*>(data),
          [bytes = bytes_](std::byte* mapped) { munmap(mapped, bytes); }};
}

PrivatePages::PrivatePages() : pagemap_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}

PrivatePages::~PrivatePages() {
  if (pagemap_ >= 0) close(pagemap_);
}

int64_t PrivatePages::faults() {
  rusage usage{};
  return getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_minflt + usage.ru_majflt : 0;
}

void PrivatePages::drop(std::byte* view, size_t bytes, int64_t faults_before) const {
  // Only a fault makes a private page, and in a steady step most units take none.
  if (faults_before != 0 && faults() == faults_before) return;
  // Dropping also unmaps the shared pages, and faulting them in again costs far more than looking.
  if (may_exist(view, bytes) && madvise(view, bytes, MADV_DONTNEED) != 0) {
    fail_errno("cannot undo a write to gathered parameters");
  }
}

bool PrivatePages::may_exist(const std::byte* view, size_t bytes) const {
  // An entry of pagemap: bit 63 present, bit 62 swapped, bit 61 a page of a file.
  const auto is_private = [](uint64_t entry) { return entry >> 62 != 0 && (entry >> 61 & 1) == 0; };
  std::array<uint64_t, 2048> entries;
  size_t page = reinterpret_cast<uintptr_t>(view) / page_size();
  const size_t end = page + (bytes + page_size() - 1) / page_size();
  while (page < end) {
    const size_t count = std::min(entries.size(), end - page);
    const auto size = static_cast<ssize_t>(count * sizeof(uint64_t));
    if (pread(pagemap_, entries.data(), size, static_cast<off_t>(page * 8)) != size) return true;
    if (std::any_of(entries.begin(), entries.begin() + count, is_private)) return true;
    page += count;
  }
  return false;
}

}  // namespace shardkit::comm
