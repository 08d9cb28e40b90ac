#pragma once

#include <map>
#include <vector>

#include "shardkeep/state.h"

namespace shardkeep {

/// The state of a load, under the keys that the checkpoint has for it. See LoadOptions::rename.
class Renaming {
 public:
  /// Throws kInvalidArgument if two stored keys get the same new one.
  Renaming(const State& asked, const std::map<Key, Key>& rename);

  /// It has the views of `asked`.
  State& stored() { return stored_; }

  /// Once `stored` is loaded: gives its values to `asked`.
  void set_values(State& asked) const;

 private:
  const Key& stored_key(const Key& asked) const;

  std::map<Key, Key> stored_keys_;  ///< By the caller's, where they differ.
  State stored_;
};

/// Gives the keys that a Renaming asked for in vain the names that the caller has for them.
void restore_names(std::vector<Key>& missing, const std::map<Key, Key>& rename);

}  // namespace shardkeep
