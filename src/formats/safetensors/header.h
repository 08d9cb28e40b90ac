#pragma once

// The JSON of the safetensors format: a file's header, and a folder's index.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/value.h"
#include "shardkeep/view.h"
#include "storage/storage.h"

namespace shardkeep::safetensors {

/// The header's name for its text metadata. It is also the key of the value that carries it.
inline constexpr std::string_view kMetadataName = "__metadata__";

/// Of a header, as in the reference library, and of an index.
inline constexpr std::int64_t kMaxJsonBytes = 100'000'000;

using TextMap = std::map<std::string, std::string>;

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

/// From tensor names to file names.
TextMap decode_weight_map(ByteSpan index);
Bytes encode_weight_map(const TextMap& weight_map, std::int64_t total_size);

}  // namespace shardkeep::safetensors
