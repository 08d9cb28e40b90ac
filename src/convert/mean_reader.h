#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "convert/buffer_pool.h"
#include "convert/input.h"
#include "formats/checkpoint.h"
#include "formats/checkpoint_source.h"

namespace shardkeep {

/// Computes each box of a tensor from the same box of several checkpoints, as it is read. It reads
/// them one after another, so their number does not change the memory that it works in. A mean is
/// rounded once, to the dtype of its target, whatever dtype the fetch names.
class MeanReader final : public Reader {
 public:
  /// Has room for the sums of one block of 16-bit floats.
  static constexpr std::int64_t kLeastMemory = 6 << 20;

  enum class Rule : std::uint8_t {
    kMean,   ///< For floats of 16 bits or more, and for complex numbers.
    kEqual,  ///< The terms must have the same bytes, and reading throws kMismatch if not.
  };

  /// `memory`, of at least kLeastMemory, is for all the threads that read.
  MeanReader(std::vector<Input> inputs, std::int64_t memory);

  const std::vector<Input>& inputs() const { return inputs_; }

  /// Returns the runs of a new tensor. `terms` are entries of the first so many inputs, in order.
  std::vector<Run> add_tensor(Rule rule, std::vector<const Entry*> terms);

  /// Returns the runs that stand for those of `value`, which is an entry of the first input.
  std::vector<Run> add_value(const Entry& value);

  Piece bytes_of_value(const Piece& piece) override;
  void read(const std::vector<Fetch>& fetches, std::span<std::byte> space) override;
  void postpone_checks() override;
  void finish_checks() override;

  /// Throws: nothing is stored, so there are no blocks to yield.
  std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) override;

 private:
  struct Recipe {
    Rule rule;
    std::vector<const Entry*> terms;
  };
  class Round;

  Reader& first() const { return *inputs_[0].checkpoint.reader; }

  const std::vector<Input> inputs_;
  std::vector<Recipe> recipes_;
  std::vector<Piece> values_;
  RunIndexes indexes_;
  BufferPool buffers_;
};

}  // namespace shardkeep
