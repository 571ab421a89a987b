#include "shardkit/format/zip.h"

#include <libdeflate.h>

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "shardkit/base/fail.h"
#include "shardkit/format/little_endian.h"

namespace shardkit::format {
namespace {

constexpr std::string_view kZipEntryMagic = "PK\3\4";
constexpr std::string_view kZipDescriptorMagic = "PK\7\10";
constexpr std::string_view kZipDirectoryMagic = "PK\1\2";
constexpr std::string_view kZipEndMagic = "PK\5\6";
constexpr std::string_view kZip64EndMagic = "PK\6\6";
constexpr std::string_view kZip64LocatorMagic = "PK\6\7";

constexpr size_t kZipEntryHeaderBytes = 30;
constexpr size_t kZipEndBytes = 22;
constexpr size_t kZip64EndBytes = 56;
constexpr size_t kZip64LocatorBytes = 20;

/// In a 32-bit field: the true value is in the ZIP64 extra field.
constexpr uint64_t kZipOverflow = 0xffffffff;
constexpr uint64_t kZip64FieldId = 1;

bool ends_by(uint64_t offset, uint64_t size, uint64_t end) {
  return offset <= end && size <= end - offset;
}

struct ZipEnd {
  uint64_t count = 0;
  uint64_t directory_size = 0;
  uint64_t directory_offset = 0;
};

ZipEnd read_zip_end(const ReadRange& read, uint64_t archive_size) {
  // torch.save writes no comment, so the end record is the very last thing.
  const size_t tail_size = std::min<uint64_t>(archive_size, kZip64LocatorBytes + kZipEndBytes);
  const std::string tail = read(archive_size - tail_size, tail_size);
  FieldReader end(std::string_view(tail).substr(tail_size - std::min(tail_size, kZipEndBytes)),
                  "the zip's end record");
  if (!end.rest().starts_with(kZipEndMagic)) {
    fail("the zip has no end record; it is cut short or damaged");
  }
  if (!tail.starts_with(kZip64LocatorMagic)) {
    end.bytes(10);
    return {end.number(2), end.number(4), end.number(4)};
  }
  FieldReader locator(tail, "the zip's end record");
  locator.bytes(8);
  const uint64_t offset = locator.number(8);
  if (!ends_by(offset, kZip64EndBytes, archive_size)) fail("the zip's end record is damaged");
  const std::string record = read(offset, kZip64EndBytes);
  FieldReader end64(record, "the zip's end record");
  if (!end64.bytes(32).starts_with(kZip64EndMagic)) fail("the zip's end record is damaged");
  return {end64.number(8), end64.number(8), end64.number(8)};
}

std::pair<std::string_view, ZipEntry> read_zip_record(FieldReader& in) {
  if (!in.bytes(8).starts_with(kZipDirectoryMagic)) fail("the zip's directory is damaged");
  const bool encrypted = in.number(2) % 2 == 1;
  const bool compressed = in.number(2) != 0;
  in.bytes(4);
  ZipEntry entry{.crc = static_cast<uint32_t>(in.number(4))};
  uint64_t stored_size = in.number(4);
  entry.size = in.number(4);
  const uint64_t name_size = in.number(2);
  const uint64_t extra_size = in.number(2);
  const uint64_t comment_size = in.number(2);
  in.bytes(8);
  entry.header_offset = in.number(4);
  const std::string_view name = in.bytes(name_size);

  for (FieldReader extra(in.bytes(extra_size), "a zip entry's extra field");
       extra.rest().size() >= 4;) {
    const uint64_t id = extra.number(2);
    FieldReader field(extra.bytes(extra.number(2)), "a zip entry's ZIP64 field");
    if (id != kZip64FieldId) continue;
    for (uint64_t* value : {&entry.size, &stored_size, &entry.header_offset}) {
      if (*value == kZipOverflow) *value = field.number(8);
    }
  }
  in.bytes(comment_size);
  if (stored_size != entry.size && !encrypted && !compressed) {
    fail("the sizes of the zip's entry ", quote(name), " disagree");
  }
  if (encrypted || compressed) {
    fail_inconclusive("the zip's entry ", quote(name),
                      " is compressed or encrypted; torch.save stores its entries as they are");
  }
  return {name, entry};
}

/// `magic`, then each {value, width in bytes}.
std::string zip_fields(std::string_view magic,
                       std::initializer_list<std::pair<uint64_t, size_t>> fields) {
  std::string out(magic);
  for (const auto& [value, width] : fields) append_field(out, value, width);
  return out;
}

bool needs_zip64(const ZipEntry& entry) {
  return entry.size >= kZipOverflow || entry.header_offset >= kZipOverflow;
}

/// The fields that an entry's header and its directory record share, up to the CRC.
std::string zip_entry_traits(const ZipEntry& entry) {
  constexpr uint64_t kUtf8WithDescriptor = 0x0808;
  constexpr uint64_t kFirstOf1980 = 0x21;
  return zip_fields("", {{needs_zip64(entry) ? 45 : 20, 2},
                         {kUtf8WithDescriptor, 2},
                         {0, 2},
                         {0, 2},
                         {kFirstOf1980, 2}});
}

}  // namespace

uint32_t zip_crc(std::string_view bytes, uint32_t so_far) {
  // Given a null pointer, libdeflate starts afresh.
  return bytes.empty() ? so_far : libdeflate_crc32(so_far, bytes.data(), bytes.size());
}

void check_zip_crc(std::string_view subject, uint32_t expected, uint32_t found) {
  if (found == expected) return;
  fail(subject, " is damaged: expected the CRC-32 ", std::hex, expected, " but found ", found);
}

ZipDirectory ZipDirectory::parse(const ReadRange& read, uint64_t archive_size) {
  const ZipEnd end = read_zip_end(read, archive_size);
  if (end.directory_size > kMaxZipDirectoryBytes) {
    fail("the zip's directory has ", end.directory_size, " bytes, but the limit is ",
         kMaxZipDirectoryBytes);
  }
  if (!ends_by(end.directory_offset, end.directory_size, archive_size)) {
    fail("the zip's directory lies past its end");
  }
  ZipDirectory directory{.offset = end.directory_offset};
  const std::string records = read(end.directory_offset, end.directory_size);
  FieldReader in(records, "the zip's directory");
  for (uint64_t i = 0; i < end.count; ++i) {
    const auto [name, entry] = read_zip_record(in);
    if (!ends_by(entry.header_offset, entry.size, directory.offset)) {
      fail("the zip's entry ", quote(name), " lies past its end");
    }
    if (!directory.entries.emplace(name, entry).second) {
      fail("the zip has two entries named ", quote(name));
    }
  }
  if (!in.rest().empty()) fail("the zip's directory has more entries than its end record says");
  return directory;
}

const ZipEntry& ZipDirectory::at(std::string_view name) const {
  const auto found = entries.find(name);
  if (found == entries.end()) fail("the zip has no entry ", quote(name));
  return found->second;
}

uint64_t ZipDirectory::locate(const ReadRange& read, std::string_view name) const {
  const ZipEntry& entry = at(name);
  const size_t size = kZipEntryHeaderBytes + name.size();
  if (ends_by(entry.header_offset, size, offset)) {
    const std::string header = read(entry.header_offset, size);
    FieldReader in(header, "a zip entry's header");
    const bool has_magic = in.bytes(26).starts_with(kZipEntryMagic);
    const uint64_t name_size = in.number(2);
    const uint64_t start = entry.header_offset + size + in.number(2);
    if (has_magic && name_size == name.size() && in.rest() == name &&
        ends_by(start, entry.size, offset)) {
      return start;
    }
  }
  fail("the header of the zip's entry ", quote(name), " is damaged");
}

void ZipWriter::begin(std::string name, uint64_t size) {
  constexpr size_t kAlignment = 64;
  end_entry();
  const ZipEntry entry{.header_offset = position_, .size = size};
  // The CRC and sizes follow the data. A ZIP64 field here says that those sizes have 8 bytes.
  std::string extra =
      needs_zip64(entry) ? zip_fields("", {{kZip64FieldId, 2}, {16, 2}, {0, 8}, {0, 8}}) : "";
  const uint64_t unpadded = position_ + kZipEntryHeaderBytes + name.size() + extra.size() + 4;
  const size_t padding = (kAlignment - unpadded % kAlignment) % kAlignment;
  extra += zip_fields("FB", {{padding, 2}}) + std::string(padding, 'Z');
  emit(std::string(kZipEntryMagic) + zip_entry_traits(entry) +
       zip_fields("", {{0, 4}, {0, 4}, {0, 4}, {name.size(), 2}, {extra.size(), 2}}) + name +
       extra);
  entry_end_ = position_ + size;
  entries_.emplace_back(std::move(name), entry);
}

void ZipWriter::append(std::string_view bytes) {
  ZipEntry& entry = entries_.back().second;
  entry.crc = zip_crc(bytes, entry.crc);
  emit(bytes);
}

void ZipWriter::add(std::string name, std::string_view bytes) {
  begin(std::move(name), bytes.size());
  append(bytes);
}

void ZipWriter::skip_entry(uint32_t crc) {
  entries_.back().second.crc = crc;
  position_ = entry_end_;
}

void ZipWriter::finish() {
  end_entry();
  const uint64_t start = position_;
  for (const auto& [name, entry] : entries_) {
    const bool wide = needs_zip64(entry);
    const uint64_t size = wide ? kZipOverflow : entry.size;
    const std::string extra = wide ? zip_fields("", {{kZip64FieldId, 2},
                                                     {24, 2},
                                                     {entry.size, 8},
                                                     {entry.size, 8},
                                                     {entry.header_offset, 8}})
                                   : "";
    emit(zip_fields(kZipDirectoryMagic, {{45, 2}}) + zip_entry_traits(entry) +
         zip_fields("",
                    {{entry.crc, 4}, {size, 4}, {size, 4}, {name.size(), 2}, {extra.size(), 2}}) +
         zip_fields("", {{0, 2}, {0, 8}, {wide ? kZipOverflow : entry.header_offset, 4}}) + name +
         extra);
  }
  const uint64_t end = position_;
  const uint64_t count = entries_.size();
  const uint64_t short_count = std::min<uint64_t>(count, 0xffff);
  emit(zip_fields(kZip64EndMagic, {{kZip64EndBytes - 12, 8}, {45, 2}, {45, 2}, {0, 8}}) +
       zip_fields("", {{count, 8}, {count, 8}, {end - start, 8}, {start, 8}}) +
       zip_fields(kZip64LocatorMagic, {{0, 4}, {end, 8}, {1, 4}}) +
       zip_fields(kZipEndMagic, {{0, 4}, {short_count, 2}, {short_count, 2}, {end - start, 4}}) +
       zip_fields("", {{std::min(start, kZipOverflow), 4}, {0, 2}}));
}

void ZipWriter::end_entry() {
  if (entries_.empty()) return;
  const auto& [name, entry] = entries_.back();
  if (position_ != entry_end_) {
    fail("the zip's entry ", quote(name), " was not given the ", entry.size, " bytes announced");
  }
  const size_t width = needs_zip64(entry) ? 8 : 4;
  emit(zip_fields(kZipDescriptorMagic, {{entry.crc, 4}, {entry.size, width}, {entry.size, width}}));
}

void ZipWriter::emit(std::string_view bytes) {
  sink_(bytes);
  position_ += bytes.size();
}

}  // namespace shardkit::format
