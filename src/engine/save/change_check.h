#pragma once

#include <vector>

#include "engine/save/outgoing.h"
#include "engine/save/view_reader.h"

namespace shardkeep {

/// Notices, by a sample of each, a tensor that changes while a lazy save has yet to capture it.
class ChangeCheck {
 public:
  /// Reads the samples. `layout` must outlive the check.
  ChangeCheck(const Layout& layout, const Outgoing& outgoing, std::uint64_t seed,
              const ViewReader& reader);

  /// Reads them again, and throws kInvalidArgument, naming the key, if one has changed.
  void verify(const ViewReader& reader) const;

 private:
  std::vector<const Key*> keys_;
  std::vector<View> samples_;
  std::vector<std::uint64_t> checksums_;
};

}  // namespace shardkeep
