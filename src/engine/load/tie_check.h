#pragma once

#include "engine/pipeline/pipeline.h"
#include "formats/reader.h"
#include "plan/load_plan.h"

namespace shardkeep {

/// Throws kMismatch, for two destinations that are tied and would get different contents.
[[noreturn]] void refuse_tie(const Key& first, const Key& second);

/// Throws kMismatch unless `reading` and its `twin`, which are to fill the same memory, would put
/// the same bytes there. It reads both through the memory of `staging`, and changes nothing else.
void check_tie(const Layout& layout, const Reading& reading, const Reading& twin, Reader& reader,
               Staging staging, Monitor& monitor);

}  // namespace shardkeep
