#pragma once

// As much of the zip format as PyTorch's archives need.

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "formats/pytorch/checked_file.h"

namespace shardkeep::pytorch {

inline constexpr std::string_view kZipMagic = "PK\x03\x04";

/// What the central directory says of a member.
struct ZipMember {
  std::string name;
  std::int64_t header_offset = 0;
  std::int64_t length = 0;
  std::int64_t stored_length = 0;
  std::uint32_t crc = 0;  ///< PyTorch writes 0 if it is told to skip them.
  std::uint16_t method = 0;
};

/// Throws kCorrupt or kUnsupported.
std::vector<ZipMember> read_zip_directory(const ReadableFile& archive);

/// The member's contents, as from with_crc.
SharedFile open_zip_member(const SharedFile& archive, const ZipMember& member,
                           LateChecks* late = nullptr);

/// Makes what goes around the contents of an archive's members, which are not compressed. Their
/// CRCs follow them, so the archive can be written front to back.
class ZipFramer {
 public:
  /// What comes before the member's `length` bytes, which then start at a multiple of 64.
  Bytes begin_member(std::string name, std::int64_t length);
  Bytes end_member(std::uint32_t crc);

  /// A whole member.
  Bytes member(std::string name, ByteSpan contents);

  /// What comes after the last member.
  Bytes finish();

 private:
  Bytes emit(Bytes bytes);

  std::vector<ZipMember> members_;
  std::int64_t position_ = 0;
};

}  // namespace shardkeep::pytorch
