#pragma once

// The records of a zip archive, as they lie in the file.

#include <cstdint>

namespace shardkeep::pytorch::zip {

/// In a field of 32 bits, it says that the number is in a zip64 record.
inline constexpr std::uint32_t kTooLarge = 0xffffffff;
inline constexpr std::uint16_t kZip64Version = 45;
inline constexpr std::uint16_t kZip64Field = 1;
inline constexpr std::uint16_t kStored = 0;
inline constexpr std::uint16_t kDeflated = 8;
inline constexpr std::uint16_t kEncrypted = 1;
inline constexpr std::uint16_t kHasDescriptor = 8;

#pragma pack(push, 1)

/// The part that a member's two headers have in common.
struct Facts {
  std::uint16_t version_needed = kZip64Version;
  std::uint16_t flags = kHasDescriptor;
  std::uint16_t method = kStored;
  std::uint16_t time = 0;
  std::uint16_t date = 0x21;  // The first of January 1980.
  std::uint32_t crc = 0;
  std::uint32_t stored_length = 0;
  std::uint32_t length = 0;
  std::uint16_t name_length = 0;
  std::uint16_t extra_length = 0;
};

struct LocalHeader {
  std::uint32_t signature = 0x04034b50;
  Facts facts;
};

struct ExtraField {
  std::uint16_t id = 0;
  std::uint16_t length = 0;
};

template <typename Length>
struct Descriptor {
  std::uint32_t signature = 0x08074b50;
  std::uint32_t crc = 0;
  Length stored_length = 0;
  Length length = 0;
};

struct CentralHeader {
  std::uint32_t signature = 0x02014b50;
  std::uint16_t version_made = kZip64Version;
  Facts facts;
  std::uint16_t comment_length = 0;
  std::uint16_t disk = 0;
  std::uint16_t internal_attributes = 0;
  std::uint32_t external_attributes = 0;
  std::uint32_t header_offset = 0;
};

struct End64 {
  std::uint32_t signature = 0x06064b50;
  std::uint64_t rest_length = 44;
  std::uint16_t version_made = kZip64Version;
  std::uint16_t version_needed = kZip64Version;
  std::uint64_t disks = 0;
  std::uint64_t members_here = 0;
  std::uint64_t members = 0;
  std::int64_t directory_length = 0;
  std::int64_t directory_offset = 0;
};

struct Locator {
  std::uint32_t signature = 0x07064b50;
  std::uint32_t disk = 0;
  std::int64_t end64_offset = 0;
  std::uint32_t disks = 1;
};

struct End {
  std::uint32_t signature = 0x06054b50;
  std::uint32_t disks = 0;
  std::uint16_t members_here = 0;
  std::uint16_t members = 0;
  std::uint32_t directory_length = 0;
  std::uint32_t directory_offset = 0;
  std::uint16_t comment_length = 0;
};

#pragma pack(pop)

}  // namespace shardkeep::pytorch::zip
