#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/load/scattered_storage.h"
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

  /// Makes the call read `step` in place of what is at its path. Call it first.
  void read_from(std::shared_ptr<ScatteredStep> step);

  /// A whole call. See share_inventory.
  Inventory take_inventory(const Path& path, const std::vector<Key>& claims);

  /// A whole call, on a native checkpoint. The rows of those of the data files `ids` that it has.
  native::FileTable describe_files(const Path& path, const std::set<std::uint64_t>& ids);

  /// Collective, after the call has thrown `error`. See ScatteredStorage::pass_over.
  bool pass_over(const Error& error);

 protected:
  /// Collective. The first step of the call.
  void begin(Call call);

  /// The part of the pool that this rank's own reading may use.
  Staging staging_to_read(Staging all) const;

  void let_go() noexcept override;

  /// Collective. Throws kReplaced if the checkpoint is not `version`.
  void open(const std::optional<std::string>& version);

  /// Collective. Makes `reader_` one that can read the pieces of `readings`. A rank learns only of
  /// the files, or DCP's items, that it needs.
  void open_data(std::vector<Reading>& readings);

  const Router router_{group_};
  Owners owners_ = {1, 0};
  std::vector<Record> records_;                  ///< If this rank is an owner.
  std::unique_ptr<ScatteredStorage> scattered_;  ///< See `read_from`.
  std::unique_ptr<Reader> reader_;

 private:
  bool is_owner() const { return owners_.owner_at(rank_).has_value(); }
  Storage& files() const { return scattered_ ? *scattered_ : storage(); }
  void expect(const std::string& version) const;

  /// Keeps this rank's share of the index of a foreign checkpoint, and notes its version.
  void adopt(Checkpoint checkpoint);

  // These are collective.
  void open_native();
  void open_dcp();
  native::FileTable look_up_files(const std::set<std::uint64_t>& ids);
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
