#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "formats/native/step_file.h"

namespace shardkeep {

/// Where one rank has put the data files of a step, so that an incremental save need not send the
/// same ones again.
class EarlierCopies {
 public:
  void add(Storage& storage, const native::StepFile& file, const Path& path);

  /// Makes `to` of an earlier copy of `file`, if there is one that is still as it was written, and
  /// the storage can.
  bool share(Storage& storage, const native::StepFile& file, const Path& to) const;

 private:
  struct Copy {
    Path path;
    std::uint64_t stamp = 0;
  };

  std::map<std::pair<std::int64_t, std::uint64_t>, Copy> copies_;  ///< By length and checksum.
};

}  // namespace shardkeep
