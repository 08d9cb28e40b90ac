#pragma once

#include "formats/checkpoint.h"

namespace shardkeep::dcp {

/// Opens a folder that PyTorch DCP or Megatron's torch_dist wrote. Each item of a tensor is a
/// piece, whose ordinal is its offset in its file. Throws kCorrupt unless they tile their tensors.
Checkpoint open(Storage& storage, const Path& folder);

// The metadata grows with the job that saved it, so few ranks of a load `open` it. The others start
// with a reader that knows no items, and learn of those that they need.

std::unique_ptr<Reader> open_without_metadata(Storage& storage, const Path& folder);

/// What a reader from `open` knows of one of its pieces.
std::string locator_of(const Reader& opened, const Piece& piece);

/// Returns what `reader`, which is from `open_without_metadata`, calls that piece. Not thread-safe.
Piece learn(Reader& reader, const Piece& piece, const std::string& locator);

}  // namespace shardkeep::dcp
