#pragma once

// Which tensors of several checkpoints belong together, and what their average has for each.

#include <cstdint>
#include <string>
#include <vector>

#include "convert/edit.h"
#include "convert/mean_reader.h"

namespace shardkeep {

/// The checkpoints that the source of a conversion is averaged with.
class Average {
 public:
  /// Throws kInvalidArgument if any two of `source`, which is at `path`, and `others` are the same.
  Average(Path path, const Checkpoint& source, std::vector<Input> others);

  /// Applies the filters of `edits` to the others. Returns the edits for `source`, without any
  /// --exclude that is for the others alone.
  Edits filter(const Edits& edits, const Checkpoint& source);

  /// Turns `source`, which has been filtered, into the average, and is the last call. Tensors match
  /// by their dotted names, and it throws kMismatch unless all have the same ones, in the same
  /// shapes. No tensor is read. For `memory`, see MeanReader.
  void apply(Checkpoint& source, std::int64_t memory, std::vector<std::string>& notes);

 private:
  Path path_;
  std::vector<Input> others_;
};

}  // namespace shardkeep
