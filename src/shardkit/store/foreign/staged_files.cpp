#include "shardkit/store/foreign/staged_files.h"

#include <random>
#include <utility>

#include "shardkit/base/fail.h"

namespace shardkit::store::foreign {

StagedFiles::StagedFiles(std::string folder, io::FileSystem& files)
    : folder_(std::move(folder)), files_(files), made_folder_(!files.status(folder_)) {
  io::make_folders(files_, folder_);
}

StagedFiles::~StagedFiles() {
  file_.reset();
  try {
    // The index goes first, so that no moment has an index without its data.
    for (; !staged_.empty(); staged_.pop_back()) files_.remove(staged_.back().path);
    if (made_folder_) files_.remove_folder_if_empty(folder_);
  } catch (const std::exception&) {
    return;  // The error that brought us here is the one to report.
  }
}

void StagedFiles::begin(const std::string& name) {
  end_file();
  std::string destination = io::join_path(folder_, name);
  refuse_if_taken(destination);
  std::random_device random;
  std::string path =
      files_.object_store(folder_) != nullptr
          ? destination
          : io::join_path(folder_, concat(".shardkit-", std::hex, random(), random(), ".partial"));
  file_ = files_.create(path);
  staged_.push_back({std::move(path), std::move(destination)});
  size_ = 0;
}

void StagedFiles::append(std::string_view bytes) {
  // Headers and small tensors come in many pieces, too small for a system call each.
  constexpr size_t kBufferBytes = size_t{256} << 10;
  if (buffer_.size() + bytes.size() > kBufferBytes) flush();
  if (bytes.size() > kBufferBytes) {
    file_->append(io::as_bytes(bytes));
  } else {
    buffer_ += bytes;
  }
  size_ += std::ssize(bytes);
}

void StagedFiles::commit() {
  end_file();
  for (Staged& file : staged_) {
    if (file.path == file.destination) continue;
    if (&file == &staged_.back() && staged_.size() > 1) files_.sync_folder(folder_);
    refuse_if_taken(file.destination);
    files_.rename(file.path, file.destination);
    file.path = file.destination;
  }
  files_.sync_folder(folder_);
  staged_.clear();
  made_folder_ = false;
}

void StagedFiles::refuse_if_taken(const std::string& path) {
  if (files_.status(path)) fail(quote(path), " exists; remove it, or choose another destination");
}

void StagedFiles::flush() {
  if (!buffer_.empty()) file_->append(io::as_bytes(buffer_));
  buffer_.clear();
}

void StagedFiles::end_file() {
  if (!file_) return;
  flush();
  file_->sync_and_close();
  file_.reset();
}

}  // namespace shardkit::store::foreign
