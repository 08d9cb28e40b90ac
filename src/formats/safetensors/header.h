#pragma once

// The header of a safetensors file.

#include <cstdint>

#include <string>
#include <string_view>
#include <vector>

#include "formats/hub/json.h"
#include "shardkeep/value.h"
#include "shardkeep/view.h"
#include "storage/storage.h"

namespace shardkeep::safetensors {

/// The header's name for its text metadata. It is also the key of the value that carries it.
inline constexpr std::string_view kMetadataName = "__metadata__";

using hub::TextMap;

struct Tensor {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape;
  std::int64_t offset = 0;  ///< In the file. Only reading sets it.
};

struct Header {
  std::vector<Tensor> tensors;  ///< In the order of their data.
  TextMap metadata;
};

/// Checks that the tensors cover the rest of the file exactly.
Header read_header(const ReadableFile& file);

/// All that comes before the data.
Bytes encode_header(const Header& header);

}  // namespace shardkeep::safetensors
