#pragma once

#include <atomic>

#include "support/faulty_storage.h"

namespace shardkeep::test {

/// Storage whose appends, or some other operation, stand still until `release`. The folder can
/// always be made and claimed.
class Stall {
 public:
  explicit Stall(bool stalled = true) { *stalled_ = stalled; }
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() { release(); }

  std::shared_ptr<Storage> storage(std::string_view at = "append") const {
    return faulty_storage([at, stalled = stalled_](std::string_view operation, const Path& path,
                                                   std::int64_t /*bytes*/) {
      if (operation == at && !is_named(path, "claim")) stalled->wait(true);
    });
  }

  void release() {
    *stalled_ = false;
    stalled_->notify_all();
  }

 private:
  std::shared_ptr<std::atomic<bool>> stalled_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace shardkeep::test
