#pragma once

#include <deque>
#include <memory>
#include <tuple>
#include <vector>

#include "formats/pytorch/zip.h"
#include "formats/slab_batcher.h"
#include "storage/storage.h"

namespace shardkeep::dcp {

/// Where an item is in its file.
struct Span {
  static auto fields(auto& self) { return std::tie(self.offset, self.length); }

  std::int64_t offset = 0;
  std::int64_t length = 0;
};

/// An item that is made in memory.
struct SmallItem {
  Bytes archive;
  std::vector<std::string> foreign_names;  ///< See Pickler.
};

/// What torch.save would write for `value`.
SmallItem encode_item(const Value& value);

/// Writes one data file: first the small items, then the tensors, whose Block::item counts the
/// calls to `add_tensor`.
class Writer final : public SlabBatcher, public Sink {
 public:
  explicit Writer(std::unique_ptr<WritableFile> file) : file_(std::move(file)) {}

  void add_small(const SmallItem& item);

  /// `box` is not empty.
  void add_tensor(DType dtype, const Box& box);

  Fences take(Batch& batch, std::span<std::byte> scratch) override;
  void append(std::span<const Batch* const> batches) override;

  /// After the last batch: finishes the file. Returns the places of all items, in order.
  std::vector<Span> finish();

 private:
  void begin_item();

  std::unique_ptr<WritableFile> file_;
  std::vector<Dims> shapes_;
  std::vector<Span> spans_;

  // Of the tensor that is being written.
  pytorch::ZipFramer framer_;
  std::int64_t bytes_left_ = 0;
  std::uint32_t crc_ = 0;
};

}  // namespace shardkeep::dcp
