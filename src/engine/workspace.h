#pragma once

#include <memory>
#include <string>
#include <vector>

#include "device/devices.h"
#include "device/staging_pool.h"
#include "engine/pipeline.h"
#include "shardkeep/checkpointer.h"
#include "storage/storage.h"

namespace shardkeep {

/// What one rank keeps from call to call to move bytes with. One call uses it at a time.
class Workspace {
 public:
  /// Throws kInvalidArgument if an option is out of range.
  Workspace(std::shared_ptr<Storage> storage, const Options& options);

  Storage& storage() const { return *storage_; }
  const Devices& devices() const { return devices_; }
  Duration timeout() const { return options_.timeout; }

  /// Readies the devices and the pool for the views of `layout`, and returns any warnings. Call it
  /// on the caller's thread.
  std::vector<std::string> prepare(const Layout& layout);

  Staging staging(bool direct_io) const;

 private:
  std::shared_ptr<Storage> storage_;
  Options options_;
  Devices devices_;
  StagingPool pool_;
};

}  // namespace shardkeep
