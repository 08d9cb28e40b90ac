#pragma once

// A rank keeps footers and pages from the step that checks its files to the one that reads them.
// For a file of terabytes that is megabytes, and one process has no room for that for 16,384 ranks.
//
// Linking this replaces native::open_data with a reader that puts its checks off until the scan,
// and keeps nothing outside it. The real reader does all the work, so each rank's peak is still
// counted.

namespace shardkeep::scale {

/// Until this is called, readers are the real ones.
void read_late();

}  // namespace shardkeep::scale
