#pragma once

#include <string>
#include <string_view>

#include "shardkeep/key.h"

namespace shardkeep {

/// The form of a key that checkpoints store and ranks exchange.
struct KeyCodec {
  static const std::string& encode(const Key& key) { return key.encoded_; }

  /// Throws kCorrupt if `bytes` is not a key.
  static Key decode(std::string_view bytes);
};

}  // namespace shardkeep
