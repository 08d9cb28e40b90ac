#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/devices.h"
#include "device/staging_pool.h"
#include "engine/pipeline/pipeline.h"
#include "formats/native/data_reader.h"
#include "shardkeep/memory.h"
#include "shardkeep/options.h"
#include "storage/storage.h"

namespace shardkeep {

/// What one rank keeps from call to call to move bytes with. One call uses it at a time.
class Workspace {
 public:
  /// Throws kInvalidArgument if an option is out of range.
  Workspace(std::shared_ptr<Storage> storage, const Options& options, int ranks_on_host);
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { release(); }

  Storage& storage() const { return *storage_; }
  std::shared_ptr<Storage> shared_storage() const { return storage_; }
  const Devices& devices() const { return devices_; }
  Duration timeout() const { return options_.timeout; }

  /// Changes those two options, between calls. Throws as the constructor does.
  void set_limits(std::size_t staging_bytes, Duration timeout);

  /// See Devices::lend.
  void lend(std::shared_ptr<Device> device) { devices_.lend(std::move(device)); }

  /// See Devices::prepare.
  void prepare(const Layout& layout);

  /// Grows the pool to stream through and, as far as it may, to hold `bytes_to_hold` at once. Pins
  /// it if there are device views. `request_bytes` is the size of a remote storage's requests, or
  /// 0. Returns any warnings.
  std::vector<std::string> provide_pool(std::int64_t bytes_to_hold, std::int64_t request_bytes = 0);
  void release() noexcept;
  void abandon_pool() { pool_.abandon(); }

  /// To stream through a small part of the pool.
  Staging staging(bool direct_io) const;

  /// Likewise, where each thread waits for the disk in turn.
  Staging staging_to_page_in() const;

  /// Likewise, into a file.
  Staging staging_to_write(bool direct_io) const;

  /// To get `bytes` out of the caller's memory as soon as can be.
  Staging staging_to_hold(std::int64_t bytes) const;

  /// Whether the page cache could keep `bytes` for each rank of this host, and have as much to
  /// spare.
  bool fits_page_cache(std::int64_t bytes) const;

  // Tests put others in the place of these.
  std::function<MemoryInfo()> host_memory = [] { return memory_info(); };
  decltype(&native::open_data) open_data = native::open_data;

 private:
  void shed_unsafe_pool() noexcept;
  std::int64_t allowance() const;
  Staging stream_through(std::span<std::byte> memory, bool direct_io) const;
  std::int64_t room_for_requests(std::int64_t rest_wanted) const;

  std::shared_ptr<Storage> storage_;
  bool chooses_threads_;
  Options options_;
  int ranks_on_host_;
  Devices devices_;
  StagingPool pool_;
  std::int64_t request_bytes_ = 0;  ///< Of the current call, as is the next.
  std::int64_t for_requests_ = 0;   ///< What it would like to have in flight.
};

}  // namespace shardkeep
