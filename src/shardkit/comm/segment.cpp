#include "shardkit/comm/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

namespace shardkit::comm {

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
  channel.fail_together(operation, [&] {
    if (channel.rank() == 0) segment = std::make_unique<Segment>(bytes);
  });
  const std::string address = channel.broadcast(operation, segment ? segment->address() : "");
  channel.fail_together(operation, [&] {
    if (!segment) segment = std::make_unique<Segment>(address, bytes);
  });
  return segment;
}

std::string Segment::address() const {
  return concat("/proc/", getpid(), "/fd/", fd_);
}

std::shared_ptr<std::byte> Segment::map() const {
  void* data = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0);
  if (data == MAP_FAILED) fail_errno(concat("cannot map ", bytes_, " bytes of shared memory"));
  return {static_cast<std::byte*>(data),
          [bytes = bytes_](std::byte* mapped) { munmap(mapped, bytes); }};
}

}  // namespace shardkit::comm
