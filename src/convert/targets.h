#pragma once

// One function for each format that a conversion can write.

#include "convert/convert.h"
#include "engine/pipeline.h"
#include "formats/checkpoint.h"

namespace shardkeep {

struct ConvertJob {
  Storage& storage;
  const Checkpoint& source;
  const Path& destination;
  const ConvertOptions& options;
  const Staging& staging;
  Monitor& monitor;
};

Conversion write_shardkeep(const ConvertJob& job);
Conversion write_safetensors(const ConvertJob& job);

}  // namespace shardkeep
