#pragma once

#include <optional>

#include "plan/router.h"

namespace shardkeep {

/// Collective. On rank 0, the mean over the ranks that have a metric of their `own`. It is exact if
/// they all have the same.
std::optional<double> mean_metric(std::optional<double> own, const Router& router);

}  // namespace shardkeep
