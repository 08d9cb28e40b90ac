#pragma once

#include <vector>

#include "plan/entry.h"
#include "shardkeep/megatron.h"

namespace shardkeep::megatron {

struct Family;

inline int count_ranks(const Parallelism& parallelism) {
  return parallelism.tensor * parallelism.pipeline * parallelism.expert;
}

/// By key, the pieces that the ranks of a job would hold, for the tensors that have Megatron's
/// names and for their optimizer state. A file id is a rank. Throws if there are none. With no
/// `family`, any built-in one will do.
std::map<Key, std::vector<Run>> place(const Entries& entries, const Parallelism& parallelism,
                                      const Family* family);

}  // namespace shardkeep::megatron
