#pragma once

// Where a rank's parameters belong, for a trainer that lays its model out as Megatron does.

#include <cstdint>
#include <optional>
#include <vector>

#include "shardkeep/state.h"

namespace shardkeep::megatron {

/// How tensor parallelism divides a parameter.
enum class Cut : std::uint8_t {
  kNone,        ///< Every rank has all of it: a norm, a router, the bias of a row-parallel layer.
  kColumn,      ///< Along axis 0. A fused QKV too, since its rows are in order of query group.
  kRow,         ///< Along axis 1.
  kGated,       ///< All gate rows and then all up rows. A rank has its part of each, in that order.
  kVocabulary,  ///< Along axis 0, and it loads from a tensor that was padded to another length.
};

/// One among `count` layers, experts or ranks.
struct Index {
  std::int64_t number = 0;
  std::int64_t count = 1;
};

struct Parameter {
  Cut cut = Cut::kNone;
  /// Of one layer's or expert's, before tensor parallelism.
  Dims shape = {};
  /// Each that is given adds a leading axis, so that all layers or experts share one key.
  std::optional<Index> layer = {};
  std::optional<Index> expert = {};
};

struct Parallelism {
  int tensor = 1;
  int pipeline = 1;
  int expert = 1;
};

/// One rank's place in a job. All of it throws kInvalidArgument for what does not divide evenly.
class Layout {
 public:
  /// In Megatron's usual order: tensor-parallel ranks are neighbours, then come the expert- and
  /// data-parallel ones, and pipeline stages are furthest apart.
  Layout(int rank, int ranks, Parallelism parallelism);

  /// For any other order.
  Layout(Index tensor, Index pipeline, Index expert = {});

  Index tensor() const { return tensor_; }
  Index pipeline() const { return pipeline_; }
  Index expert() const { return expert_; }

  /// Those of `count` that this rank has.
  std::vector<Index> layers(std::int64_t count) const;
  std::vector<Index> experts(std::int64_t count) const;

  Dims local_shape(const Parameter& parameter) const;

  /// Where the rows of this rank's part go: to one place, or half each to two if it is gated.
  std::vector<Placement> placements(const Parameter& parameter) const;

  /// Adds `local`, which has the local shape.
  void add(State& state, const Key& key, const Parameter& parameter, const View& local) const;

  /// Adds a distributed optimizer's state for some of the local elements: `flat` has one axis, and
  /// holds those from `start` on, in row-major order. It is stored in the shape of the parameter.
  void add_range(State& state, const Key& key, const Parameter& parameter, const View& flat,
                 std::int64_t start) const;

 private:
  Index tensor_;
  Index pipeline_;
  Index expert_;
};

}  // namespace shardkeep::megatron
