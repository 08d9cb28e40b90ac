#include "shardkeep/saving.h"

#include "engine/save/background_save.h"

namespace shardkeep {
namespace {

BackgroundSave& usable(BackgroundSave& save) {
  if (save.is_orphan())
    fail(ErrorCode::kInvalidArgument, "this save belongs to the parent process");
  return save;
}

}  // namespace

Saving& Saving::operator=(Saving&& other) noexcept {
  const Saving dropped(std::exchange(save_, std::exchange(other.save_, nullptr)));
  return *this;
}

Saving::~Saving() {
  wait_staged();
  if (save_ && save_->is_orphan()) abandon(std::move(save_));
}

bool Saving::done() { return !save_ || usable(*save_).done(); }

void Saving::wait_staged() noexcept {
  if (save_ && !save_->is_orphan()) save_->wait_staged();
}

Report Saving::wait() { return save_ ? usable(*save_).wait() : Report(); }

}  // namespace shardkeep
