#pragma once

// The keys under which a checkpoint holds what no caller has named.

#include <optional>
#include <vector>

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

/// What a load asks for in place of `key` if that is stored, but is renamed. No checkpoint has it.
Key vacated_key(const Key& key);

/// The argument of `vacated_key`, if `key` is its result.
std::optional<Key> parse_vacated_key(const Key& key);

/// Whether `key` is that of the Python package's notes, or of safetensors' metadata.
bool is_note(const Key& key);

/// The keys on the way down to `key`, from its first step to itself.
std::vector<Key> keys_down_to(const Key& key);

/// The first step of `key`.
Key top_of(const Key& key);

}  // namespace shardkeep
