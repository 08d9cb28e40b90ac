#include "device/devices.h"

#include <algorithm>

#include "base/errors.h"
#include "device/cuda_device.h"

namespace shardkeep {

void Devices::prepare(const Layout& layout) {
  in_use_.clear();
  const auto use = [&](const View& view) {
    const Location& location = view.location;
    if (location.kind == Location::Kind::kCuda) check_cuda_view(view);
    if (std::ranges::find(in_use_, location) != in_use_.end()) return;
    if (!open_.contains(number_of(location))) open(location);
    at(location).follow(location.stream);
    in_use_.push_back(location);
  };
  for (const LocalEntry& local : layout.entries()) {
    for (const View& view : layout.views(local)) {
      if (!view.location.is_host()) about([&] { return quote(local.key); }, [&] { use(view); });
    }
  }
}

void Devices::open(const Location& location) {
  if (location.kind != Location::Kind::kCuda) {
    fail(ErrorCode::kInvalidArgument, "the view is neither on the host nor on a CUDA device");
  }
  open_.emplace(location.device, open_cuda_device(location.device, timeout_));
}

std::shared_ptr<Device> Devices::any_in_use() const {
  return in_use_.empty() ? nullptr : open_.at(number_of(in_use_[0]));
}

void Devices::set_timeout(Duration timeout) {
  timeout_ = timeout;
  for (const auto& [number, device] : open_) device->set_timeout(timeout);
}

bool Devices::settle() const noexcept {
  bool settled = true;
  for (const Location& location : in_use_) {
    settled = open_.find(number_of(location))->second->settle() && settled;
  }
  if (!settled) leave_unsettled();
  return settled;
}

bool Devices::take_unsettled() noexcept {
  if (!unsettled_.exchange(false)) return false;
  const auto is_idle = [](const auto& open) { return open.second->is_idle(); };
  bool idle = false;
  error_from([&] {
    for (const Backoff backoff(Duration(100)); !idle && backoff.pause();)
      idle = std::ranges::all_of(open_, is_idle);
  });
  return !idle;
}

}  // namespace shardkeep
