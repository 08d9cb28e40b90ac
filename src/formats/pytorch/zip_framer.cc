#include <algorithm>

#include "codec/crc32.h"
#include "formats/pytorch/zip.h"
#include "formats/pytorch/zip_records.h"
#include "tensor/box.h"

namespace shardkeep::pytorch {
namespace {

/// PyTorch aligns its members, so that it can map them, with an extra field that it calls "FB".
constexpr std::int64_t kMemberAlignment = 64;
constexpr std::uint16_t kPaddingField = 0x4246;

void put(Bytes& out, ByteSpan bytes) { out.insert(out.end(), bytes.begin(), bytes.end()); }

template <typename... Records>
void put_records(Bytes& out, const Records&... records) {
  (put(out, std::as_bytes(std::span(&records, 1))), ...);
}

std::uint32_t narrow(std::int64_t number) { return std::min<std::int64_t>(number, zip::kTooLarge); }

}  // namespace

Bytes ZipFramer::begin_member(std::string name, std::int64_t length) {
  Bytes extra;
  zip::LocalHeader header;
  if (length >= zip::kTooLarge) {
    put_records(extra, zip::ExtraField{zip::kZip64Field, 16}, length, length);
    header.facts.length = header.facts.stored_length = zip::kTooLarge;
  }
  const std::int64_t end =
      position_ + sizeof header + name.size() + extra.size() + sizeof(zip::ExtraField);
  const std::uint16_t padding = round_up(end, kMemberAlignment) - end;
  put_records(extra, zip::ExtraField{kPaddingField, padding});
  extra.resize(extra.size() + padding);
  header.facts.name_length = name.size();
  header.facts.extra_length = extra.size();
  Bytes out;
  put_records(out, header);
  put(out, bytes_of(name));
  put(out, extra);
  members_.push_back({std::move(name), position_, length, length});
  position_ += length;
  return emit(std::move(out));
}

Bytes ZipFramer::end_member(std::uint32_t crc) {
  members_.back().crc = crc;
  const std::int64_t length = members_.back().length;
  Bytes out;
  if (length >= zip::kTooLarge) {
    put_records(
        out, zip::Descriptor<std::int64_t>{.crc = crc, .stored_length = length, .length = length});
  } else {
    put_records(out, zip::Descriptor<std::uint32_t>{
                         .crc = crc, .stored_length = narrow(length), .length = narrow(length)});
  }
  return emit(std::move(out));
}

Bytes ZipFramer::member(std::string name, ByteSpan contents) {
  Bytes out = begin_member(std::move(name), std::ssize(contents));
  put(out, contents);
  put(out, end_member(zip_crc(contents)));
  return out;
}

Bytes ZipFramer::finish() {
  Bytes out;
  for (const ZipMember& member : members_) {
    Bytes large;
    for (const std::int64_t number : {member.length, member.length, member.header_offset}) {
      if (number >= zip::kTooLarge) put_records(large, number);
    }
    zip::CentralHeader header = {.header_offset = narrow(member.header_offset)};
    header.facts.crc = member.crc;
    header.facts.length = header.facts.stored_length = narrow(member.length);
    header.facts.name_length = member.name.size();
    header.facts.extra_length = large.empty() ? 0 : sizeof(zip::ExtraField) + large.size();
    put_records(out, header);
    put(out, bytes_of(member.name));
    if (large.empty()) continue;
    put_records(out, zip::ExtraField{zip::kZip64Field, static_cast<std::uint16_t>(large.size())});
    put(out, large);
  }
  const std::int64_t length = std::ssize(out);
  const std::uint16_t count = std::min<std::size_t>(members_.size(), 0xffff);
  put_records(out,
              zip::End64{.members_here = members_.size(),
                         .members = members_.size(),
                         .directory_length = length,
                         .directory_offset = position_},
              zip::Locator{.end64_offset = position_ + length},
              zip::End{.members_here = count,
                       .members = count,
                       .directory_length = narrow(length),
                       .directory_offset = narrow(position_)});
  return emit(std::move(out));
}

Bytes ZipFramer::emit(Bytes bytes) {
  position_ += std::ssize(bytes);
  return bytes;
}

}  // namespace shardkeep::pytorch
