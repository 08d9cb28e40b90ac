#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "formats/reader.h"
#include "storage/storage.h"

namespace shardkeep {

enum class Format : std::uint8_t { kShardkeep, kSafetensors };

/// A checkpoint of any format, opened whole by one process.
struct Checkpoint {
  Format format = Format::kShardkeep;
  int ranks = 1;    ///< Of the job that saved it.
  Entries entries;  ///< Tied ones have their runs filled in.
  std::unique_ptr<Reader> reader;
  std::vector<Path> data_files;
};

/// Throws kNotFound or kUnsupported, saying what `path` is instead, if it is neither.
Format detect_format(Storage& storage, const Path& path);

/// Reads no tensor data. `storage` must outlive the result.
Checkpoint open_checkpoint(Storage& storage, const Path& path);

}  // namespace shardkeep
