#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/operation.h"
#include "formats/native/catalog.h"
#include "plan/router.h"

namespace shardkeep {

/// What a checkpoint holds, for a caller that has to know before it can say what to load.
struct Inventory {
  static auto fields(auto& self) { return std::tie(self.version, self.entries); }

  std::string version;         ///< Tells it from whatever else the path has held, or will.
  std::vector<Entry> entries;  ///< Without their runs.
};

/// One rank's part in opening a checkpoint of any format, after which each owner has its share of
/// the index. A load begins so.
class Opening : public Operation {
 public:
  Opening(ProcessGroup& group, std::shared_ptr<Workspace> workspace, const Observer& observer)
      : Operation("load", group, std::move(workspace), observer) {}

  /// A whole call. Every rank gets the result, which grows with the keys but not with the job.
  Inventory take_inventory(const Path& path);

 protected:
  bool is_foreign() const { return manifest_.index.empty(); }

  /// Collective. Throws kReplaced if the checkpoint is not `version`.
  void open(const std::optional<std::string>& version);

  const Router router_{group_};
  native::Manifest manifest_;  ///< Of a foreign checkpoint, it has only an id.
  Owners owners_ = {1, 0};
  native::Index bucket_;            ///< If this rank is an owner.
  std::unique_ptr<Reader> reader_;  ///< `open` sets it for a foreign checkpoint alone.

 private:
  void expect(const std::string& version) const;

  /// Returns the version.
  std::string open_foreign();

  // The work of the steps that may block.
  void identify(Monitor& monitor);
  void read_index(Monitor& monitor);
  void read_foreign_index(Monitor& monitor);
};

}  // namespace shardkeep
