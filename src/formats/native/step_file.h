#pragma once

// The files of a checkpoint as they move between tiers: whole, and known by their checksums.

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "formats/native/index.h"
#include "formats/native/manifest.h"
#include "formats/native/removal.h"

namespace shardkeep::native {

/// A data file or an index part.
struct StepFile {
  static auto fields(auto& self) {
    return std::tie(self.is_index, self.id, self.length, self.tail_length, self.tail_checksum);
  }

  static StepFile of(const DataFile& row) {
    return {false, row.id, row.length, row.footer_length, row.footer_checksum};
  }
  static StepFile of(std::uint64_t number, const IndexPart& part) {
    return {true, number, part.length, part.length, part.checksum};
  }

  /// Only which file it is, if `name` is that of one in the save `save_id`.
  static std::optional<StepFile> named(const std::string& name, const std::string& save_id);

  std::string name_in(const std::string& save_id) const;

  bool is_index = false;
  std::uint64_t id = 0;
  std::int64_t length = 0;
  /// The end of the file, whose checksum vouches for all the rest: a footer, or a whole index part.
  std::int64_t tail_length = 0;
  std::uint64_t tail_checksum = 0;
};

/// Opens the file at `path`, and checks all of it that a load would, through `buffer`, which holds
/// at least a chunk. Throws kCorrupt if it is missing or is not `file`.
std::unique_ptr<ReadableFile> open_checked(Storage& storage, const Path& path, const StepFile& file,
                                           std::span<std::byte> buffer, const Tick& tick);

}  // namespace shardkeep::native
