#pragma once

// A rank keeps footers and pages from the step that checks its files to the one that reads them.
// For a file of terabytes that is megabytes, and one process has no room for that for 16,384 ranks.

#include "formats/native/data_reader.h"

namespace shardkeep::scale {

/// As native::open_data, but the reader puts its checks off until the scan, and keeps nothing
/// outside it. The real reader does all the work, so each rank's peak is still counted.
decltype(native::open_data) open_data_late;

}  // namespace shardkeep::scale
