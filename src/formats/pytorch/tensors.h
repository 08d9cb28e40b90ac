#pragma once

// Tensors as PyTorch pickles them.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "formats/pytorch/pickle.h"
#include "shardkeep/key.h"
#include "tensor/box.h"

namespace shardkeep::pytorch {

/// Which elements of which storage a tensor is.
struct TensorRecord {
  auto operator<=>(const TensorRecord&) const = default;

  std::string_view storage;
  DType dtype = DType::kU8;
  Dims shape;
  std::int64_t offset = 0;  ///< In bytes.
  Dims strides = {};        ///< Empty if it is row-major.
};

/// Whether `object` is a tensor or a parameter of any kind, even one that read_tensor refuses.
bool is_tensor(const Object& object);

/// Throws kUnsupported, saying what it is instead, unless it is a dense tensor of a known dtype.
TensorRecord read_tensor(const Object& object);

/// If `read`, which reads the tensor at `key`, finds it to be of a kind that Shardkeep lacks, the
/// reason. Any other error is thrown.
std::optional<std::string> why_unreadable(const Key& key, const std::function<void()>& read);

/// The part `box` of `tensor`, as a tensor.
TensorRecord narrow(TensorRecord tensor, const Box& box);

/// The bytes of one element of a class of storage, such as torch.FloatStorage.
std::int64_t element_bytes(const Object& storage_class);

}  // namespace shardkeep::pytorch
