#pragma once

// Random tensors and layouts, drawn from RapidCheck so that a failure shrinks.

#include <functional>
#include <vector>

#include "support/model.h"

namespace shardkeep::test {

/// Whether `holds` in all of `cases` random cases, or in the sample of them that
/// support/sampler.h describes. The functions below may be called only inside `holds`.
bool for_random_cases(int cases, const std::function<bool()>& holds);

/// From `least` to `most`, both included.
std::int64_t pick(std::int64_t least, std::int64_t most);

/// Of any dtype. Most are tiny; some have several chunks, and some can be compressed.
Tensor random_tensor(const std::string& name);

/// Boxes that tile `tensor`, not as a rule in a grid. Some may be empty.
std::vector<Box> random_tiling(const Tensor& tensor, int cuts);

Arrangement random_arrangement(DType dtype, std::size_t axes);

/// The shards of each rank: boxes and flat runs, with replicas, in any arrangement.
std::vector<std::vector<Shard>> random_layout(const std::vector<Tensor>& tensors, int ranks);

}  // namespace shardkeep::test
