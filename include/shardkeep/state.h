#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "shardkeep/error.h"
#include "shardkeep/key.h"
#include "shardkeep/value.h"
#include "shardkeep/view.h"

namespace shardkeep {

/// Says that a one-axis view holds a run of a box's elements in row-major order, as the optimizer
/// state of ZeRO does. The run is as long as the view.
struct FlatRange {
  Dims extent = {};        ///< Of the box. Empty means the whole tensor.
  std::int64_t start = 0;  ///< Where in the box the run begins.
};

/// Where a view belongs in its tensor.
struct Placement {
  /// Empty means that the view is the whole tensor. If the view has fewer axes, its extent is 1
  /// along the leading ones: one layer of a stack, say.
  Dims global_shape = {};
  /// Empty means the origin.
  Dims offset = {};
  std::optional<FlatRange> flat = {};
  /// Lets a load accept a stored tensor with other lengths, as for a padded vocabulary. What both
  /// shapes cover is loaded, and the rest of the view is set to zero.
  bool padded = false;
  /// Makes a lazy save capture this tensor before it returns, as it does values and the tensors of
  /// which this rank holds at most 64 KiB. It is for what changes before the optimizer's step, such
  /// as running statistics.
  bool changes_early = false;
};

/// What one rank saves, or the places that it loads into. It refers to tensors and owns values.
///
/// Nothing is checked here. The save or load does that, so that every rank hears of a mistake.
class State {
 public:
  struct Shard {
    Key key;
    View view;
    Placement placement;
  };
  struct Item {
    Value value;
    bool per_rank = false;
  };

  /// Adds one shard of the tensor `key`. A rank may add none or many. Ranks that add the same box
  /// are replicas, which a save compares. If they differ, each rank's copy of a whole tensor of at
  /// most 64 KiB is kept, and any other tensor fails the save.
  void add(Key key, View view, Placement placement = {});

  /// Sets a value. If it differs between the ranks that set it, each one's is kept. A load replaces
  /// the values that have been set, so set a placeholder to ask for one.
  void set(const Key& key, Value value);

  /// Sets a value that each rank has its own of, such as a generator. Every rank must set it.
  void set_per_rank(const Key& key, Value value);

  /// Says that the ranks' copies of a value or a whole tensor may drift apart, and that any one
  /// will do for all, as with running statistics. Copies that differ are then kept whatever their
  /// size, and a job with another number of ranks gets the first rank's.
  void mark_as_buffer(const Key& key);

  /// Throws kNotFound if `key` was never set.
  const Value& value(const Key& key) const;

  /// Throws kMismatch if the value is not a T: see Value::as.
  template <typename T>
  T get(const Key& key) const {
    const Value& found = value(key);
    try {
      return found.as<T>();
    } catch (const Error& error) {
      throw Error(error.code(), "'" + key.to_string() + "': " + error.what());
    }
  }

  const std::vector<Shard>& shards() const { return shards_; }
  const std::map<Key, Item>& values() const { return values_; }
  const std::set<Key>& buffers() const { return buffers_; }

 private:
  std::vector<Shard> shards_;
  std::map<Key, Item> values_;
  std::set<Key> buffers_;
};

}  // namespace shardkeep
