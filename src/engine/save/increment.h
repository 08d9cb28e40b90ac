#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "engine/process_group.h"
#include "engine/save/outgoing.h"
#include "engine/save/rank_plan.h"
#include "engine/save/rank_writer.h"

namespace shardkeep {

/// One rank's part in making a save incremental. Make the calls in this order.
///
/// A file of the last save is taken over whole, if at least half of its slot is unchanged. Other
/// tensors that are unchanged are written once more, apart from those that change, so that the next
/// save can take them over.
class Increment {
 public:
  /// As Storage::share.
  using Share = std::function<bool(const Path& from, const Path& to)>;

  /// `next` has all that describes the new save, but for its pieces and files.
  Increment(Storage& storage, int rank, native::Baseline last, native::Baseline next)
      : storage_(storage), rank_(rank), last_(std::move(last)), next_(std::move(next)) {}

  /// Collective. Forgets the last save unless it had the same plan, and returns whether it had.
  bool follows_last(ProcessGroup& group);

  /// Blocks. A piece whose file has been removed or written to counts as changed.
  void compare(const Outgoing& outgoing, Source& source, const Staging& staging, Monitor& monitor);

  /// Collective. Puts each tensor into a slot.
  void choose_slots(const Layout& layout, const RankPlan& plan, const Outgoing& outgoing,
                    const Router& router);

  /// Blocks. Gives the new save the files that it takes over. False if `share` is.
  bool take_over(const Share& share);

  /// Blocks. Undoes `take_over` and `choose_slots`, so that everything is written.
  void forgo();

  /// Leaves in `outgoing` what has to be written.
  void narrow(Outgoing& outgoing);

  RankWriter::Apart apart() const { return apart_; }
  Digests& digests() { return *digests_; }

  /// Blocks. Adds the files that were taken over to `files`, which are those that were written.
  void note_files(std::vector<native::DataFile>& files, Monitor& monitor);

  /// Those of the plan, with each tensor in its slot.
  std::vector<Record> in_slots(std::vector<Record> records) const;

  /// For the next save, once this one is committed.
  native::Baseline finish() { return std::move(next_); }

 private:
  using SlotBytes = std::array<std::uint64_t, native::kSlots>;

  bool is_as_written(const native::Baseline::File& file) const;
  Path new_path(int slot) const;

  /// Is given the bytes that are unchanged in each old slot. Returns the new slot of each.
  std::array<int, native::kSlots> assign_slots(const SlotBytes& unchanged);

  Storage& storage_;
  const int rank_;
  native::Baseline last_;
  native::Baseline next_;

  std::uint64_t job_bytes_ = 0;
  std::vector<bool> unchanged_;  ///< By piece, before `narrow`, as is the next.
  std::vector<int> piece_slots_;
  std::vector<int> record_slots_;  ///< Empty if all are 0.
  std::map<int, int> taken_from_;  ///< From a new slot to the old one.
  RankWriter::Apart apart_;
  std::vector<std::uint64_t> written_;  ///< The ordinals after `narrow`.
  std::unique_ptr<Digests> digests_;
};

}  // namespace shardkeep
