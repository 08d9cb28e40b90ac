#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "shardkeep/value.h"
#include "storage/storage.h"

namespace shardkeep::native {

struct IndexPart {
  static auto fields(auto& self) { return std::tie(self.length, self.checksum); }

  std::int64_t length = 0;
  std::uint64_t checksum = 0;
};

/// Tells a step from those that had its folder before it, or will have.
struct StepId {
  static auto fields(auto& self) { return std::tie(self.folder, self.save_id); }
  auto operator<=>(const StepId&) const = default;

  std::string folder;   ///< Its name in the folder of the run.
  std::string save_id;  ///< Empty if it is in another format, or too damaged to say.
};

/// See format/manifest.fbs.
struct TierInfo {
  static auto fields(auto& self) {
    return std::tie(self.sequence, self.resumed_step, self.resumed_sequence, self.files,
                    self.is_due);
  }
  bool operator==(const TierInfo&) const = default;

  bool abandons(std::int64_t step, const TierInfo& other) const {
    return step > resumed_step && other.sequence < resumed_sequence;
  }

  std::int64_t sequence = 0;
  std::int64_t resumed_step = -1;
  std::int64_t resumed_sequence = 0;
  std::int64_t files = 0;
  bool is_due = false;
};

struct Manifest {
  /// Without what no load needs.
  static auto fields(auto& self) {
    return std::tie(self.save_id, self.ranks, self.index, self.step);
  }

  std::string save_id;
  int ranks = 0;
  std::vector<IndexPart> index;
  std::optional<std::int64_t> step = {};  ///< If a Manager saved it.
  std::vector<StepId> abandoned = {};     ///< The steps that a rollback has left behind.
  std::optional<double> metric = {};      ///< Never NaN.
  std::optional<TierInfo> tier = {};
};

Bytes encode_manifest(const Manifest& manifest);

/// Throws kUnsupported for a foreign or newer file, and kCorrupt for a damaged one.
Manifest decode_manifest(ByteSpan bytes);

/// Whether a save has been committed in `folder`, however it has fared since.
bool has_manifest(Storage& storage, const Path& folder);

Manifest read_manifest(Storage& storage, const Path& folder);

/// Likewise. `stored` gets the file, even if that is damaged.
Manifest read_manifest(Storage& storage, const Path& folder, Committed& stored);

/// On a remote storage, where each look takes a round trip, it pays to ask for the manifest before
/// anything else. Nothing means that the folder must be examined.
std::optional<Manifest> guess_manifest(Storage& storage, const Path& folder);

/// As open_member, but throws kReplaced if the save `save_id` is no longer the one in `folder`.
std::unique_ptr<ReadableFile> open_file_of(Storage& storage, const Path& folder,
                                           const std::string& save_id, const std::string& name,
                                           std::int64_t length, std::int64_t tail_bytes);

}  // namespace shardkeep::native
