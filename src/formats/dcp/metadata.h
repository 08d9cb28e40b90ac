#pragma once

// The `.metadata` of a PyTorch distributed checkpoint: a pickle that says where each item is.

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "codec/decompress.h"
#include "formats/dcp_names.h"
#include "formats/pytorch/pickle.h"
#include "shardkeep/key.h"
#include "shardkeep/value.h"
#include "tensor/box.h"

namespace shardkeep::dcp {

/// One whole torch.save archive inside a data file: a box of a tensor, or a value.
struct Item {
  static auto fields(auto& self) {
    return std::tie(self.box, self.file, self.offset, self.length, self.compression);
  }

  Box box;
  std::string file;
  std::int64_t offset = 0;
  std::int64_t length = 0;
  Compression compression = Compression::kNone;
};

/// What is stored under one name.
struct Record {
  Key key;  ///< The name, in its steps.
  bool is_tensor = false;
  DType dtype = DType::kU8;
  Dims shape = {};
  std::vector<Item> items = {};
  std::string unreadable = {};  ///< Why, if Shardkeep cannot represent it.
};

using Metadata = std::map<std::string, Record>;

/// Adds what one metadata file says. Empty items are left out, but not replicas, and
/// nothing checks that the items cover their tensors.
void decode_metadata(const pytorch::Object& root, Metadata& metadata);

Bytes encode_metadata(const Metadata& metadata);

}  // namespace shardkeep::dcp
