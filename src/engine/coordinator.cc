#include "engine/coordinator.h"

namespace shardkeep {

void Coordinator::prepare() {
  or_undo([&] { transaction_.prepare(); });
}

std::optional<std::string> Coordinator::commit() {
  or_undo([&] {
    transaction_.write();
    transaction_.confirm();
  });
  publish();
  const auto error = group_.forgive([&] { transaction_.collect(); });
  if (!error) return std::nullopt;
  return fmt::format("the checkpoint is saved, but old files may have been left ({})", *error);
}

void Coordinator::or_undo(const std::function<void()>& phases) {
  try {
    phases();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kCommunication) transaction_.undo();
    throw;
  }
}

void Coordinator::publish() {
  try {
    transaction_.publish();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kCommunication) throw;
    if (transaction_.may_have_published(error)) {
      fail(error.code(),
           "{}; the path holds either what it held before or the whole new checkpoint", error);
    }
    transaction_.undo();
    throw;
  }
}

void await_visible(Storage& storage, const Awaited& file, Duration patience,
                   const std::function<void()>& tick) {
  for (const Backoff backoff(patience, std::chrono::milliseconds(200));;) {
    const auto status = storage.status(file.path);
    if (status && file.size.value_or(status->size) == status->size) return;
    tick();
    if (!backoff.pause()) {
      fail(ErrorCode::kStorage,
           "{}, which rank {} wrote, cannot be seen here after {:g} s: the storage is not shared "
           "by all ranks, or another job removed it",
           quote(file.path), file.writer, seconds(patience));
    }
  }
}

}  // namespace shardkeep
