#pragma once

// Checkpoints of terabytes whose tensors are holes.
//
// Linking this replaces what moves or reads tensor bytes: run_pipeline, move_flows and ViewReader.
// The first still forms every batch and lists every chunk, but only values, which are U8, have
// contents. So all metadata is made, written, read and checked by the real code, and no view is
// touched.

#include <functional>
#include <memory>

#include "storage/storage.h"

namespace shardkeep::scale {

/// Makes sparse files, and syncs nothing. It calls `opened` for each file that is opened to read.
std::shared_ptr<Storage> hollow_storage(std::function<void(const Path&)> opened);

}  // namespace shardkeep::scale
