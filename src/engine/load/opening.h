#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/operation.h"
#include "formats/checkpoint.h"
#include "formats/native/catalog.h"
#include "plan/inventory.h"
#include "plan/load_plan.h"

namespace shardkeep {

/// One rank's part in opening a checkpoint of any format, after which each owner has its share of
/// the index. A load begins so.
class Opening : public Operation {
 public:
  Opening(ProcessGroup& group, std::shared_ptr<Workspace> workspace, const Observer& observer)
      : Operation("load", group, std::move(workspace), observer) {}

  /// A whole call. See share_inventory.
  Inventory take_inventory(const Path& path, const std::vector<Key>& claims);

 protected:
  /// Collective. Throws kReplaced if the checkpoint is not `version`.
  void open(const std::optional<std::string>& version);

  /// Collective. Makes `reader_` one that can read the pieces of `readings`. A rank learns only of
  /// the files, or DCP's items, that it needs.
  void open_data(std::vector<Reading>& readings);

  const Router router_{group_};
  Owners owners_ = {1, 0};
  std::vector<Record> records_;  ///< If this rank is an owner.
  std::unique_ptr<Reader> reader_;

 private:
  bool is_owner() const { return owners_.owner_at(rank_).has_value(); }
  void expect(const std::string& version) const;

  /// Keeps this rank's share of the index of a foreign checkpoint, and notes its version.
  void adopt(Checkpoint checkpoint);

  // These are collective.
  void open_native();
  void open_dcp();
  void fetch_file_table(const std::vector<Reading>& readings);
  void fetch_locators(std::vector<Reading>& readings);

  // The work of the steps that may block.
  void identify(Monitor& monitor);
  void read_index(Monitor& monitor);
  void read_dcp_metadata(Monitor& monitor);
  void read_foreign_index(Monitor& monitor);

  Format format_ = Format::kShardkeep;
  native::Manifest manifest_;      ///< Of a foreign checkpoint, it has only an id.
  native::FileTable owned_files_;  ///< If this rank is an owner.
};

}  // namespace shardkeep
