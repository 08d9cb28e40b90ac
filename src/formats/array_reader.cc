#include "formats/array_reader.h"

#include <limits>

#include "codec/value_codec.h"
#include "formats/damage.h"

namespace shardkeep {
namespace {

/// The file id of the pieces of values, whose ordinals count the calls to add_value.
constexpr std::uint64_t kValueFile = std::numeric_limits<std::uint64_t>::max();

/// Runs `work`, so that damage that it finds is put down to the file and the key of `fetch`.
template <typename Work>
auto reading(const FileSet& files, const Fetch& fetch, const Work& work) {
  if (fetch.piece.file == kValueFile) return work();
  return parsing(files.path(fetch.piece.file), [&] {
    return about([&] { return phrase("", quote(*fetch.key), " " + to_string(fetch.piece.box)); },
                 work);
  });
}

class ArrayScan final : public Scan {
 public:
  ArrayScan(ArrayReader& reader, const std::vector<Fetch>& fetches)
      : reader_(reader), fetches_(fetches), order_(storage_order(fetches)) {}

  Batch next(std::int64_t target_bytes) override {
    Batch batch;
    for (; done_ < order_.size(); ++done_, next_cell_ = 0) {
      const Fetch& fetch = fetches_[order_[done_]];
      if (next_cell_ == 0)
        cells_ = reader_.locate(fetch).cells_for(wanted_box(fetch).relative_to(fetch.piece.box),
                                                 kCellBytes);
      for (; next_cell_ < cells_.size(); ++next_cell_) {
        Box box = cells_.cell(next_cell_);
        for (std::size_t axis = 0; axis < box.axes(); ++axis) {
          box.offset[axis] += fetch.piece.box.offset[axis];
        }
        if (!batch.add({order_[done_], fetch.dtype, box, batch.size}, target_bytes)) return batch;
      }
    }
    return batch;
  }

  Fences fill(Batch& batch, std::span<std::byte> /*scratch*/) override {
    for (const Block& block : batch.blocks) {
      const Fetch& fetch = fetches_[block.item];
      const StoredArray array = reader_.locate(fetch);
      reading(reader_.files, fetch,
              [&] { array.read(block.box.relative_to(fetch.piece.box), batch.bytes_of(block)); });
    }
    return {};
  }

 private:
  static constexpr std::int64_t kCellBytes = kMaxBlockBytes / 2;

  ArrayReader& reader_;
  const std::vector<Fetch>& fetches_;
  const std::vector<std::size_t> order_;
  std::size_t done_ = 0;
  Grid cells_ = {{}, {}};  ///< Of the current piece.
  std::int64_t next_cell_ = 0;
};

}  // namespace

Entry ArrayReader::add_value(Key key, std::function<Value()> make) {
  const Piece piece = {{}, kValueFile, makers_.size()};
  makers_.push_back(std::move(make));
  return {std::move(key), EntryKind::kValue, DType::kU8, {}, {}, {Run{piece}}};
}

Entry ArrayReader::add_unreadable(const Key& key, const std::string& reason) {
  return add_value(key,
                   [=]() -> Value { fail(ErrorCode::kUnsupported, "{}: {}", quote(key), reason); });
}

SharedFile ArrayReader::encoded_value(const Piece& piece) {
  return encoded_.get(piece.ordinal, 1,
                      [&] { return file_of(encode_value(makers_[piece.ordinal]())); });
}

Piece ArrayReader::bytes_of_value(const Piece& piece) {
  return {Box::whole({encoded_value(piece)->size()}), kValueFile, piece.ordinal};
}

std::unique_ptr<Scan> ArrayReader::scan(const std::vector<Fetch>& fetches) {
  return std::make_unique<ArrayScan>(*this, fetches);
}

StoredArray ArrayReader::locate(const Fetch& fetch) {
  if (fetch.piece.file == kValueFile)
    return {encoded_value(fetch.piece), DType::kU8, fetch.piece.box.extent};
  SharedFile file = files.open(fetch.piece.file);
  return reading(files, fetch, [&] { return locate_tensor(fetch, std::move(file)); });
}

}  // namespace shardkeep
