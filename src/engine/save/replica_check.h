#pragma once

// Finding the state that differs between ranks which seem to share it, and keeping each rank's.

#include <map>
#include <vector>

#include "engine/process_group.h"
#include "engine/save/view_reader.h"
#include "plan/save_plan.h"

namespace shardkeep {

/// One rank's part in comparing the replicas of one save. Call the methods in their order here.
class ReplicaCheck {
 public:
  /// Unless `is_strict`, large tensors other than buffers are compared by a sample that `seed`
  /// chooses, which must be the same on all ranks. `layout` and `plan` must outlive the check.
  ReplicaCheck(const State& state, const Layout& layout, const SavePlan& plan, bool is_strict,
               std::uint64_t seed);

  /// What `read_replicas` reads.
  std::int64_t bytes() const;
  void read_replicas(const ViewReader& reader);

  /// Collective. Returns whether anything differs, on any rank. Throws kInvalidArgument if the
  /// ranks' copies of that cannot be kept.
  bool compare(ProcessGroup& group, const Router& router);

  /// Takes this rank's copies of the tensors that differ and will be stored as values.
  void read_own_copies(const ViewReader& reader);

  /// `state`, with each key that differs held by its first rank alone, and with every rank's copy
  /// under its RankCopiesKey.
  State separate(const State& state, int rank);

 private:
  /// A key that differs, and what all the ranks that have it say of it.
  struct Divergence {
    static auto fields(auto& self) {
      return std::tie(self.key, self.first_rank, self.holders, self.is_buffer, self.is_large);
    }
    void merge(const Divergence& later);

    Key key;
    int first_rank = 0;
    int holders = 1;
    bool is_buffer = false;
    bool is_large = false;  ///< Whether it is a large tensor, of one dtype and shape.
  };

  void refuse_unless_kept(const Difference& difference) const;

  /// Whether the copies stream from the caller's memory, as the rows of one tensor.
  bool is_stacked(const Divergence& divergence) const;

  const Layout& layout_;
  const SavePlan& plan_;
  const bool is_strict_;
  int ranks_ = 0;
  std::vector<View> views_;               ///< For each of the plan's replicas. A value's is empty.
  std::vector<std::uint64_t> checksums_;  ///< Likewise.
  std::map<Key, Divergence> divergences_;
  std::map<Key, Value> own_tensors_;
};

}  // namespace shardkeep
