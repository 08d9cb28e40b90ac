#pragma once

#include <optional>

#include "formats/reader.h"

namespace shardkeep {

/// The copy of `block` to the host memory that wants it, if that is just one target of `fetch`,
/// which wants all of it as it is. The caller sets CopyPlan::from.
std::optional<CopyPlan> plan_in_place(const Block& block, const Fetch& fetch);

}  // namespace shardkeep
