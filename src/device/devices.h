#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "device/device.h"
#include "plan/layout.h"

namespace shardkeep {

/// The devices that the caller's tensors have been on. No other is ever touched, and without any
/// the driver is not even loaded.
class Devices {
 public:
  explicit Devices(Duration timeout = {}) : timeout_(timeout) {}

  /// Sets the one device that all views of kLentMemory are on.
  void lend(std::shared_ptr<Device> device) { open_[kLent] = std::move(device); }

  /// Checks the device views of `layout`, opens their devices, and orders later copies after their
  /// streams. Call it on the caller's thread, while no other thread uses this object.
  void prepare(const Layout& layout);

  /// One of the devices of the last layout, or null if that was all on the host.
  std::shared_ptr<Device> any_in_use() const;

  /// `location` must be one of those of the last layout.
  Device& at(const Location& location) const { return *open_.at(number_of(location)); }

  /// As for `prepare`, no other thread may use this object meanwhile.
  void set_timeout(Duration timeout);

  /// See Device::settle.
  bool settle() const noexcept;

  /// Notes that work has been left in a queue with nobody waiting for it, as a failed `settle`
  /// does.
  void leave_unsettled() const { unsettled_ = true; }

  /// Whether such work may yet run. It waits only briefly, and forgets that work either way.
  bool take_unsettled() noexcept;

 private:
  static constexpr int kLent = -1;
  static int number_of(const Location& location) {
    return location.kind == kLentMemory ? kLent : location.device;
  }

  void open(const Location& location);

  Duration timeout_;
  std::map<int, std::shared_ptr<Device>> open_;
  std::vector<Location> in_use_;
  mutable std::atomic<bool> unsettled_ = false;
};

}  // namespace shardkeep
