#include "python/lent_device.h"

#include <map>

#include "tensor/packing.h"

namespace shardkeep::python {
namespace {

/// By their starts. The GIL guards it, and it is never destroyed, since the GIL may be gone by
/// then.
std::map<std::uintptr_t, nb::object>& regions() {
  static auto* const copiers = new std::map<std::uintptr_t, nb::object>();
  return *copiers;
}

class Passed final : public Fence {
 public:
  void wait() override {}
};

class LentDevice final : public Device {
 public:
  void copy(Direction direction, std::byte* to, const std::byte* from, std::int64_t bytes,
            const Loop& rows) override {
    const bool to_host = direction == Direction::kToHost;
    const auto address = reinterpret_cast<std::uintptr_t>(to_host ? from : to);
    const std::int64_t host_step = to_host ? rows.to_step : rows.from_step;
    in_python(ErrorCode::kDevice, [&] {
      const auto& [start, copier] = *std::prev(regions().upper_bound(address));
      copier(to_host, lend_memory(to_host ? to : from, (rows.count - 1) * host_step + bytes),
             host_step, address - start, to_host ? rows.from_step : rows.to_step, rows.count,
             bytes);
    });
  }

  std::unique_ptr<Fence> fence() override { return std::make_unique<Passed>(); }
  bool is_idle() override { return true; }
  bool settle() noexcept override { return true; }

  // Python waits for the caller's stream before a call, and no copy is ever left for later.
  void follow(void* /*stream*/) override {}
  void set_timeout(Duration /*timeout*/) override {}

  // PyTorch cannot pin memory that it did not allocate.
  void pin(std::span<std::byte> /*memory*/) override {}
  void unpin(std::span<std::byte> /*memory*/) noexcept override {}

  void use_queue(const std::function<void(void*)>& /*enqueue*/) override {
    fail(ErrorCode::kUnsupported, "a transport needs CUDA tensors");
  }
};

}  // namespace

std::shared_ptr<Device> lent_device() { return std::make_shared<LentDevice>(); }

// The addresses lie above all real ones, so no tensor on the host can seem to be tied to one here.
Region::Region(std::int64_t bytes, nb::object copy) {
  static std::uintptr_t next = std::uintptr_t{1} << 60;
  start_ = std::exchange(next, next + round_up(bytes + 1, 64));
  regions().emplace(start_, std::move(copy));
}

Region::~Region() { regions().extract(start_); }

void* Region::at(std::int64_t offset) const {
  return reinterpret_cast<void*>(start_ + offset);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace shardkeep::python
