#pragma once

// Save, load and convert all move batches of boxes from a Source, through the pool, to a Sink. The
// side that is a file also acts as the Batcher, since it has an order and a layout to keep.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "codec/chunk_codec.h"
#include "device/device.h"
#include "tensor/packing.h"
#include "tensor/views.h"

namespace shardkeep {

/// No format needs more than this in one block.
inline constexpr std::int64_t kMaxBlockBytes = 1 << 20;

/// A box that lies, dense and row-major, in a batch's buffer.
struct Block {
  std::int64_t size() const { return byte_size(dtype, box.extent); }

  std::size_t item = 0;  ///< A position in the list that both the Source and the Sink were given.
  DType dtype = DType::kU8;
  Box box;
  std::int64_t offset = 0;  ///< In the buffer.

  // For the use of the side that is a file.
  std::int64_t file_offset = 0;
  std::uint64_t checksum = 0;
  Encoding encoding = {};
  /// The Source delivers it itself, so it has no room in the buffer. See Scan::allow_in_place.
  bool is_in_place = false;
};

struct Batch {
  /// Appends `block`, unless the batch has others and would then exceed `target_bytes`.
  bool add(Block block, std::int64_t target_bytes) {
    const std::int64_t end = block.is_in_place ? size : block.offset + block.size();
    if (end > target_bytes && !blocks.empty()) return false;
    size = end;
    blocks.push_back(std::move(block));
    return true;
  }

  /// The bytes of the blocks, without any padding.
  std::int64_t payload() const {
    std::int64_t bytes = 0;
    for (const Block& block : blocks) bytes += block.size();
    return bytes;
  }

  std::span<std::byte> bytes_of(const Block& block) const {
    return buffer.subspan(block.offset, block.size());
  }
  Operand operand_of(const Block& block) const {
    return {buffer.data() + block.offset, block.dtype, block.box.extent};
  }
  BoxView box_view_of(const Block& block) const {
    return {block.box, dense_view(buffer.data() + block.offset, block.dtype, block.box.extent)};
  }

  std::vector<Block> blocks;  ///< By ascending offset.
  std::int64_t size = 0;
  std::span<std::byte> buffer;  ///< `size` bytes of the pool, on a page boundary.
  bool is_aligned = false;      ///< Whether the Batcher has laid it out for direct I/O.
};

class Batcher {
 public:
  virtual ~Batcher() = default;

  /// The next batch, without a buffer yet; one with no blocks ends the run. It exceeds
  /// `target_bytes`, a multiple of the page size, only if it has one block. One thread at a time.
  virtual Batch next(std::int64_t target_bytes) = 0;
};

class Source {
 public:
  virtual ~Source() = default;

  /// Puts the blocks into the buffer; they are there once the fences have been passed. Several
  /// threads call at once, each with `scratch` of its own, of at least kMaxBlockBytes.
  virtual Fences fill(Batch& batch, std::span<std::byte> scratch) = 0;

  /// If `fill` returned fences, this does what is left of its work once they have been passed.
  virtual void complete(Batch& /*batch*/, std::span<std::byte> /*scratch*/) {}
};

class Sink {
 public:
  virtual ~Sink() = default;

  /// The work that needs no order. Threads and fences are as for Source::fill.
  virtual Fences take(Batch& /*batch*/, std::span<std::byte> /*scratch*/) { return {}; }

  /// The work that does: batches that have been taken, in their order, one thread at a time.
  virtual void append(std::span<const Batch* const> /*batches*/) {}
};

}  // namespace shardkeep
