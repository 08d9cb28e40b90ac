#pragma once

// ZeRO keeps the trained parameters, and the optimizer's state for them, as flat partitions.
//
// In stages 1 and 2 the parameters of a group lie end to end, and that is cut among the ranks. In
// stage 3 each parameter is padded and cut among the ranks, and a rank's parts lie end to end.

#include <map>
#include <string>
#include <vector>

#include "formats/pytorch/joiner.h"

namespace shardkeep::deepspeed {

struct Parameter {
  std::string name;
  Dims shape;
};

/// Reads a dict from names to shapes.
std::vector<Parameter> parameters_in(const pytorch::Object& shapes);

/// What stage 3 gives each of `ranks` of a parameter, with the padding.
std::int64_t share_of(const Parameter& parameter, std::int64_t ranks);

/// The elements of `parameter`, whose share starts at `start` in each rank's partition.
std::vector<pytorch::Part> join_shares(const Parameter& parameter,
                                       const std::vector<pytorch::FlatParts>& by_rank,
                                       std::int64_t start);

/// The optimizer files of one step.
class Partitions {
 public:
  /// `groups` are the parameters in the order of the partitions.
  Partitions(pytorch::Joiner& joiner, std::vector<std::vector<Parameter>> groups);

  /// The ranks come in order. Returns how many the file says that there are.
  std::int64_t add(const pytorch::Joiner::File& file);

  /// The master weights of each parameter. Throws kCorrupt unless they fill the partitions.
  std::map<std::string, std::vector<pytorch::Part>> place_weights();

  /// Gives the state the keys that PyTorch's get_state_dict would, under "optimizer".
  void place_optimizer();

 private:
  /// By group in stages 1 and 2, and by rank in stage 3.
  using Flat = std::vector<pytorch::FlatParts>;

  /// Of one of the optimizer's flat parameters: what has no element for each of the weights.
  struct Counters {
    std::map<std::string, pytorch::Part> tensors;
    std::map<std::string, Value> values;
  };

  /// Calls `visit` with a parameter, its parts in `flat`, and the flat parameter that it is in.
  using Visit =
      std::function<void(const Parameter&, const std::vector<pytorch::Part>&, std::size_t)>;

  void append(Flat& flat, std::size_t position, const pytorch::Part& part) const;
  void add_state(const pytorch::Joiner::File& file, std::size_t position,
                 const pytorch::Object& state);
  void add_groups(const pytorch::Joiner::File& file, const pytorch::Object& groups);
  bool fits(const Flat& flat) const;
  void cut(const Flat& flat, const Visit& visit) const;

  pytorch::Joiner& joiner_;
  const std::vector<std::vector<Parameter>> groups_;
  std::int64_t ranks_ = 0;  ///< That have been added.
  bool is_stage_3_ = false;
  std::vector<Dims> paddings_;  ///< After each parameter.
  Flat weights_;
  std::map<std::string, Flat> moments_;
  std::map<std::size_t, Counters> counters_;
  std::vector<std::map<std::string, Value>> settings_;  ///< Of each of the optimizer's groups.
  std::map<std::size_t, std::size_t> group_of_;         ///< Each flat parameter.
  std::string unjoined_;                                ///< A state that is not by element.
};

}  // namespace shardkeep::deepspeed
