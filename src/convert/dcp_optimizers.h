#pragma once

// The Python package stores an optimizer by its parameters' keys in the whole state, with a value
// for each member of a group. PyTorch's `get_state_dict` goes by their names within the model, and
// lists them in each group.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "convert/edit.h"
#include "formats/checkpoint.h"

namespace shardkeep {

class DcpOptimizers {
 public:
  /// Comes before the edits, since those may leave the model out.
  explicit DcpOptimizers(const Checkpoint& source);

  /// Gives the optimizers among the edited `entries` PyTorch's keys. The lists of their groups'
  /// members go to `edited.added`.
  void apply(Entries& entries, Edited& edited) const;

 private:
  struct Parameter {
    std::int64_t group = 0;
    std::optional<std::size_t> position = {};  ///< For its order, if the checkpoint says.
    std::string first_name = {};               ///< That of a tied weight, which PyTorch goes by.
    std::optional<std::string> param_name = {};
  };

  struct Optimizer {
    /// What PyTorch calls a parameter that was stored as `stored`, and is `edited` now.
    Value name_for(const Key::Step& stored, const Key::Step& edited) const;

    std::map<Key, Parameter> parameters;  ///< By their names, as keys of one step.
    std::vector<std::int64_t> empty_groups;
    std::string model;  ///< The start of all those names that is the model's key.
  };

  void find_members(const Entries& entries);
  void find_models(const Entries& entries);
  void read_note(const Value& note);

  std::map<Key, Optimizer> optimizers_;
  std::size_t noted_ = 0;  ///< How many parameters have a position.
};

}  // namespace shardkeep
