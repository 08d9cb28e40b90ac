#pragma once

// The keys under which a checkpoint holds what no caller has named.

#include <optional>

#include "shardkeep/key.h"

namespace shardkeep {

/// Where the ranks' copies of `original` are kept if they differ. That key has the first rank's.
struct RankCopiesKey {
  /// Nothing if `key` is an ordinary one.
  static std::optional<RankCopiesKey> parse(const Key& key);

  Key key() const;

  Key original;
  bool is_buffer = false;  ///< Whether the first rank's will do for any other.
};

/// Whether `key` is that of the Python package's notes, or of safetensors' metadata.
bool is_note(const Key& key);

/// The first step of `key`.
Key top_of(const Key& key);

}  // namespace shardkeep
