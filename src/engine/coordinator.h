#pragma once

// How the ranks of a save or a conversion put a checkpoint in place, all or nothing.

#include <functional>
#include <optional>
#include <string>

#include "engine/process_group.h"
#include "storage/storage.h"

namespace shardkeep {

/// The phases of one save or conversion, in their order. Each has the same outcome on all ranks.
class Transaction {
 public:
  virtual ~Transaction() = default;

  /// Claims the destination.
  virtual void prepare() = 0;

  /// Writes the data files, where no reader looks yet.
  virtual void write() = 0;

  /// Has another rank see each file, and writes the index.
  virtual void confirm() = 0;

  /// The moment of commit.
  virtual void publish() = 0;

  /// Removes what the new checkpoint has made obsolete.
  virtual void collect() = 0;

  /// Whether the new checkpoint may stand although `publish` threw `error`.
  virtual bool may_have_published(const Error& error) = 0;

  /// Removes what the other phases have made. It does not throw.
  virtual void undo() = 0;
};

/// Takes a transaction through its phases, and decides what a failure in each one means. If the
/// ranks lose contact, none can know whether another has published, so nothing is undone.
class Coordinator {
 public:
  Coordinator(ProcessGroup& group, Transaction& transaction)
      : group_(group), transaction_(transaction) {}

  void prepare();

  /// All the later phases. What fails once the checkpoint stands is returned as a warning.
  std::optional<std::string> commit();

 private:
  void or_undo(const std::function<void()>& phases);
  void publish();

  ProcessGroup& group_;
  Transaction& transaction_;
};

/// A file or folder that another rank has made.
struct Awaited {
  Path path;
  int writer = 0;
  std::optional<std::int64_t> size = {};
};

/// Waits until `file` can be seen here: a network file system may deny for a while that it exists.
/// It calls `tick` after each look in vain, and throws kStorage after `patience`.
void await_visible(Storage& storage, const Awaited& file, Duration patience,
                   const std::function<void()>& tick);

}  // namespace shardkeep
