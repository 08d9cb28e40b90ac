#pragma once

// What PyTorch and NumPy call the dtypes.

#include <optional>
#include <span>
#include <string_view>

#include "shardkeep/view.h"

namespace shardkeep::pytorch {

/// A name is empty where that library has none.
struct DTypeNames {
  DType dtype;
  std::string_view torch;    ///< In the module torch, as is the next.
  std::string_view storage;  ///< The class of its typed storage.
  std::string_view numpy;
};

/// Throws kUnsupported if PyTorch lacks it.
const DTypeNames& names_of(DType dtype);

/// From a name such as "torch.bfloat16" or "torch.BFloat16Storage".
std::optional<DType> dtype_from_torch(std::string_view name);
std::optional<DType> dtype_from_numpy(std::string_view name);

// PyTorch counts F4 in pairs along the last axis. These convert lengths or offsets, and throw
// kUnsupported if there is no such thing on the other side.
Dims from_torch_counts(DType dtype, Dims counts);
Dims to_torch_counts(DType dtype, Dims counts);

}  // namespace shardkeep::pytorch
