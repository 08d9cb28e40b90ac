#include <algorithm>

#include <cstring>

#include "base/errors.h"
#include "formats/pytorch/zip.h"
#include "formats/pytorch/zip_records.h"
#include "storage/files.h"

namespace shardkeep::pytorch {
namespace {

constexpr std::int64_t kMaxDirectoryBytes = 128 << 20;

[[noreturn]] void refuse_directory() {
  fail(ErrorCode::kCorrupt, "its zip directory is malformed");
}

ByteSpan take(ByteSpan& rest, std::size_t count) {
  if (count > rest.size()) refuse_directory();
  return std::exchange(rest, rest.subspan(count)).first(count);
}

template <typename T>
T take(ByteSpan& rest) {
  T record;
  std::memcpy(&record, take(rest, sizeof record).data(), sizeof record);
  return record;
}

/// Nothing if there is no such record at `offset`.
template <typename T>
std::optional<T> record_at(const ReadableFile& file, std::int64_t offset) {
  T record;
  if (offset < 0 || offset > file.size() - std::int64_t{sizeof record}) return {};
  file.read(offset, std::as_writable_bytes(std::span(&record, 1)));
  return record.signature == T().signature ? std::optional(record) : std::nullopt;
}

std::int64_t find_end(const ReadableFile& file) {
  const std::int64_t usual = file.size() - std::int64_t{sizeof(zip::End)};
  if (record_at<zip::End>(file, usual)) return usual;
  const std::int64_t first = std::max<std::int64_t>(usual - 0xffff, 0);  // A comment may follow.
  const Bytes tail = read_bytes(file, first, file.size() - first);
  const std::size_t found = text_of(tail).rfind("PK\x05\x06");
  if (found == std::string_view::npos || std::cmp_greater(found, usual - first)) {
    fail(ErrorCode::kCorrupt, "it is cut short: it lacks the directory that ends a zip archive");
  }
  return first + static_cast<std::int64_t>(found);
}

Bytes read_directory(const ReadableFile& file) {
  const std::int64_t end_offset = find_end(file);
  const zip::End end = record_at<zip::End>(file, end_offset).value_or(zip::End());
  std::int64_t offset = end.directory_offset;
  std::int64_t length = end.directory_length;
  if (const auto locator =
          record_at<zip::Locator>(file, end_offset - std::int64_t{sizeof(zip::Locator)})) {
    const auto end64 = record_at<zip::End64>(file, locator->end64_offset);
    if (!end64) refuse_directory();
    offset = end64->directory_offset;
    length = end64->directory_length;
  }
  if (offset < 0 || length < 0 || length > end_offset - offset) refuse_directory();
  check_limit("bytes in its zip directory", length, kMaxDirectoryBytes);
  return read_bytes(file, offset, length);
}

void apply_zip64(ByteSpan extra, ZipMember& member) {
  while (extra.size() >= sizeof(zip::ExtraField)) {
    const auto field = take<zip::ExtraField>(extra);
    ByteSpan numbers = take(extra, field.length);
    if (field.id != zip::kZip64Field) continue;
    for (std::int64_t* number : {&member.length, &member.stored_length, &member.header_offset}) {
      if (*number != zip::kTooLarge) continue;
      *number = take<std::int64_t>(numbers);
      if (*number < 0) refuse_directory();
    }
  }
}

}  // namespace

std::vector<ZipMember> read_zip_directory(const ReadableFile& archive) {
  const Bytes directory = read_directory(archive);
  std::vector<ZipMember> members;
  for (ByteSpan rest = directory; !rest.empty();) {
    const auto header = take<zip::CentralHeader>(rest);
    const zip::Facts facts = header.facts;
    if (header.signature != zip::CentralHeader().signature) refuse_directory();
    if ((facts.flags & zip::kEncrypted) != 0) fail(ErrorCode::kUnsupported, "it is encrypted");
    members.push_back({std::string(text_of(take(rest, facts.name_length))), header.header_offset,
                       facts.length, facts.stored_length, facts.crc, facts.method});
    apply_zip64(take(rest, facts.extra_length), members.back());
    take(rest, header.comment_length);
  }
  return members;
}

SharedFile open_zip_member(const SharedFile& archive, const ZipMember& member, LateChecks* late) {
  const auto name = [&] { return abbreviate(quote(member.name)); };
  const auto header = record_at<zip::LocalHeader>(*archive, member.header_offset);
  if (!header) fail(ErrorCode::kCorrupt, "its member {} has no header", name());
  const std::int64_t start = member.header_offset + std::int64_t{sizeof *header} +
                             header->facts.name_length + header->facts.extra_length;
  SharedFile contents = part_of(archive, start, member.stored_length);
  if (member.method == zip::kDeflated) {
    contents = expand(*contents, Compression::kDeflate, member.length);
  } else if (member.method != zip::kStored) {
    fail(ErrorCode::kUnsupported, "its member {} is compressed by zip's method {}", name(),
         member.method);
  }
  if (contents->size() != member.length) {
    fail(ErrorCode::kCorrupt, "its member {} has the wrong length", name());
  }
  if (member.crc == 0) return contents;
  // An expanded member holds a descriptor, which must not wait for the end.
  return with_crc(std::move(contents), member.name, member.crc,
                  member.method == zip::kStored ? late : nullptr);
}

}  // namespace shardkeep::pytorch
