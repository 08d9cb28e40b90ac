#include "shardkeep/manager.h"

#include "engine/manager/manager_impl.h"

namespace shardkeep {
namespace {

ManagerImpl& usable(const std::unique_ptr<ManagerImpl>& impl) {
  if (!impl) fail(ErrorCode::kInvalidArgument, "this Manager has been moved from");
  return *impl;
}

}  // namespace

Manager::Manager(Checkpointer& checkpointer, const Path& root, const ManagerOptions& options)
    : impl_(std::make_unique<ManagerImpl>(
          [&checkpointer]() -> Engine& { return checkpointer.engine(); }, root, options)) {}

Manager::Manager(Manager&& other) noexcept = default;

Manager& Manager::operator=(Manager&& other) noexcept {
  Manager dropped(std::move(other));
  impl_.swap(dropped.impl_);
  return *this;
}

Manager::~Manager() {
  if (impl_) impl_->close();
}

Report Manager::save(std::int64_t step, const State& state, const SaveOptions& options,
                     std::optional<double> metric) {
  return usable(impl_).save(step, state, options, metric);
}

Saving Manager::save_async(std::int64_t step, const State& state, const SaveOptions& options,
                           std::optional<double> metric) {
  return usable(impl_).save_async(step, state, options, metric);
}

std::vector<std::int64_t> Manager::steps() { return usable(impl_).steps(); }

std::optional<std::int64_t> Manager::latest() {
  const std::vector<std::int64_t> all = steps();
  return all.empty() ? std::nullopt : std::optional(all.back());
}

std::map<std::int64_t, double> Manager::metrics() { return usable(impl_).metrics(); }

std::optional<std::int64_t> Manager::best() { return usable(impl_).best(); }

RestoreReport Manager::restore(State& state, const RestoreOptions& options) {
  return usable(impl_).restore(state, options);
}

void Manager::abandon_after(std::int64_t step) { usable(impl_).abandon_after(step); }

SweepReport Manager::sweep() { return usable(impl_).sweep(); }

bool Manager::save_requested() { return usable(impl_).save_requested(); }

void Manager::upload_latest() { usable(impl_).upload_latest(); }

Report Manager::wait_uploaded() { return usable(impl_).wait_uploaded(); }

Path Manager::path_of(std::int64_t step) const { return usable(impl_).path_of(step); }

}  // namespace shardkeep
