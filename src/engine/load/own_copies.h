#pragma once

// Giving each rank its own copy of what differed between the ranks when it was saved.

#include <map>
#include <vector>

#include "device/transfer.h"
#include "plan/match.h"
#include "tensor/tagged.h"

namespace shardkeep {

/// One rank's part in that, for one load. Call the methods in their order here.
class OwnCopies {
 public:
  /// `stored` are the checkpoint's entries that have a RankCopiesKey. `layout` is that of what the
  /// caller asks for. Throws kMismatch if `options` do not say what to do on this number of ranks.
  OwnCopies(const std::vector<Entry>& stored, const Layout& layout, LoadOptions options, int rank,
            int ranks);

  /// The keys that this rank asks for, and that differed.
  std::vector<Key> keys() const;

  /// The per-rank values to load first: into `own` this rank's, and into `all` every rank's.
  State own;
  State all;

  /// Once those are loaded: what is left to load of `state`. Throws kMismatch if this rank's copy
  /// of a key does not fit, or if it has none and the options do not say what to do then.
  State remainder(const State& state);

  /// Of the keys that are not in the remainder.
  const Findings& findings() const { return findings_; }

  /// Fills the views of the tensors that are not in the remainder, through `buffer` in the pool.
  void fill_tensors(Transfer& transfer, std::span<std::byte> buffer) const;

  /// Sets the values that are not in the remainder.
  void set_values(State& state);

 private:
  /// What a key gets.
  enum class Choice : std::uint8_t { kOwn, kFirst, kAll, kNothing };

  struct Wanted {
    Entry copies;
    LocalEntry local;
    std::vector<BoxView> box_views;
    Choice choice = Choice::kOwn;
  };

  /// For a rank that has no copy of its own.
  Choice choose_other(const Wanted& wanted, const std::string& why_none) const;
  void check_ties() const;
  void take_own(const Wanted& wanted);
  void check_fit(const LocalEntry& local, DType dtype, const Dims& shape);

  const LoadOptions options_;
  const int rank_;
  std::map<Key, Wanted> wanted_;
  std::vector<std::pair<Key, Key>> ties_;  ///< The destinations that are the same memory.
  Findings findings_;
  std::vector<std::pair<const Wanted*, InlineArray>> tensors_;  ///< They refer to `own`.
  std::map<Key, Value> values_;
};

/// Replaces the value `key` of `state`, and leaves it as common or as per-rank as it was.
void replace_value(State& state, const Key& key, Value value);

}  // namespace shardkeep
