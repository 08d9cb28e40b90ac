#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "formats/detect.h"
#include "formats/native/index.h"
#include "formats/reader.h"

namespace shardkeep {

/// A checkpoint of any format, opened whole by one process.
struct Checkpoint {
  Format format = Format::kShardkeep;
  int ranks = 1;         ///< Of the job that saved it.
  Entries entries = {};  ///< Tied ones have their runs filled in.
  std::unique_ptr<Reader> reader = {};
  std::vector<Path> data_files = {};
  std::vector<native::DataFile> file_table = {};  ///< For kShardkeep, a row for each, by id.
  bool has_checksums = false;

  /// Tensors of a kind that Shardkeep lacks, and what each is. Among the entries they are values
  /// that fail to be read, so they do not stand in the way of the others.
  std::map<Key, std::string> unreadable = {};

  /// If the path names a file that holds only one rank's part of a checkpoint, a sentence that says
  /// so. Its contents may be shown as they are, but must not be taken for the whole.
  std::string only_one_ranks = {};

  /// What someone who converts it should know.
  std::vector<std::string> notes = {};

  /// About what the index takes to parse or to cache, beyond the entries.
  std::int64_t index_memory = 0;
};

/// Has room for the footers of some 170,000 pieces.
inline constexpr std::int64_t kFooterCacheBytes = 4 << 20;

/// Reads no tensor data. `storage` must outlive the result. Reading tensor by tensor goes through
/// all the files for each, and is slow unless `cache_bytes` has room for all their footers.
Checkpoint open_checkpoint(Storage& storage, const Path& path,
                           std::int64_t cache_bytes = kFooterCacheBytes);

/// Whether a key is that of a library's notes, and not of anything that the user saved.
bool is_bookkeeping(const Entry& entry);

// For the readers of foreign formats.

/// Marks the tensors that have the same pieces as an earlier one as tied to it.
void tie_twins(Entries& entries);

/// Throws kCorrupt unless the pieces of each tensor cover it exactly once. `files`, by their ids,
/// are named where their pieces overlap.
void check_tiling(const Entries& entries, const std::vector<Path>& files = {});

}  // namespace shardkeep
