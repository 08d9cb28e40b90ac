#pragma once

// A plain model of sharded state. It finds each element by its own arithmetic, one at a time, and
// shares none with the library.

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "shardkeep/state.h"
#include "tensor/box.h"

namespace shardkeep::test {

/// A mask that leaves elements something to be compressed by.
inline constexpr std::uint64_t kTame = 0x8383'8383'8383'8383;

/// A tensor whose every element is a hash of its position.
struct Tensor {
  std::string name;
  DType dtype = DType::kF32;
  Dims shape = {};
  std::uint64_t seed = 1;
  std::uint64_t mask = ~std::uint64_t{0};  ///< Of the bits that may be set.
};

/// How a shard lies in its buffer. The default is dense and row-major.
struct Arrangement {
  std::vector<std::size_t> order = {};  ///< The axes, outermost first.
  Dims steps = {};                      ///< For each axis. Negative ones run backwards.
};

/// A box of a tensor, or a run of that box's elements.
struct Shard {
  Tensor tensor;
  Box box;
  Arrangement arrangement = {};
  std::optional<std::pair<std::int64_t, std::int64_t>> run = {};  ///< Begin and end.
};

Shard whole(const Tensor& tensor);

/// Part `part` of `parts` along `axis`, cut as evenly as can be. It may be empty.
Shard part_of(const Tensor& tensor, std::size_t axis, int part, int parts);

/// Whether `dense` is the whole of `tensor`.
bool holds_tensor(const View& dense, const Tensor& tensor);

/// The memory of one rank. Every shard has a buffer of its own, with guard bytes in all the gaps.
class Memory {
 public:
  /// Shards with the tensors' contents.
  static Memory filled(const std::vector<Shard>& shards) { return {shards, true}; }
  static Memory blank(const std::vector<Shard>& shards) { return {shards, false}; }

  /// Whether every shard has its tensor's contents, and every gap is as it was.
  bool is_exact() const;
  bool is_blank() const;

  std::vector<Bytes> buffers;
  State state;

 private:
  Memory(const std::vector<Shard>& shards, bool filled);

  std::vector<Shard> shards_;
};

}  // namespace shardkeep::test
