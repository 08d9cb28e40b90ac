#pragma once

#include "formats/checkpoint.h"

namespace shardkeep {

struct ConvertOptions;

/// The source of a conversion, or one of the checkpoints that it is averaged with.
struct Input {
  Path path;
  Checkpoint checkpoint;
};

/// Opens the checkpoint that `given` stands for. Throws if it is only one rank's part, or if
/// writing to `destination` would change it.
Input open_input(Storage& storage, const Path& given, const Path& destination,
                 const ConvertOptions& options);

}  // namespace shardkeep
