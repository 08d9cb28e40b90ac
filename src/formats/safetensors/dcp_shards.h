#pragma once

// The files of PyTorch DCP's HuggingFaceStorageWriter. Their metadata says where each tensor starts
// within the whole, but not how large the whole is, nor how many ranks there were.

#include <map>
#include <optional>
#include <string>

#include "formats/hub/folder.h"
#include "formats/safetensors/header.h"

namespace shardkeep::safetensors {

/// Takes what DCP notes out of the metadata. Returns the offset of each tensor, unless DCP did not
/// write the file.
std::optional<std::map<std::string, Dims>> take_dcp_offsets(Header& header);

/// Adds the tensors of one file as pieces, which make the tensors in `all` grow.
void add_dcp_shards(const std::map<std::string, Dims>& offsets, Entries found, Entries& all);

/// Returns the number of ranks. Throws kCorrupt, naming it, if the names show that a file is
/// missing.
int count_dcp_ranks(const hub::Members& members);

/// Without save_distributed, the ranks overwrite each other's files, and the index counts the bytes
/// of them all. Throws kCorrupt if those are more than `all` has.
void check_not_overwritten(Storage& storage, const Path& index, const Entries& all);

}  // namespace shardkeep::safetensors
