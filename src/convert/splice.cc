#include "convert/splice.h"

#include <algorithm>

#include "base/errors.h"
#include "codec/value_codec.h"
#include "formats/checkpoint_source.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

/// What the ordinal of a piece counts.
enum FileId : std::uint8_t { kOrigins, kValues };

/// Its last `axes` axes have the extents of the piece's last ones, and the others have 1.
struct Origin {
  const Entry* entry;
  Box box;
  std::size_t axes;
};

Box box_of(const Splicer::Rows& rows, std::int64_t count) {
  Box box = Box::whole(rows.entry->shape);
  std::ranges::copy(rows.stack, box.offset.begin());
  std::fill_n(box.extent.begin(), rows.stack.size(), 1);
  box.offset.at(rows.stack.size()) = rows.first;
  box.extent.at(rows.stack.size()) = count;
  return box;
}

/// `part` is measured from the corner of the piece.
Box translate(const Box& part, const Origin& origin) {
  Box box = origin.box;
  for (std::size_t back = 1; back <= origin.axes; ++back) {
    box.offset[box.axes() - back] += part.offset[part.axes() - back];
    box.extent[box.axes() - back] = part.extent[part.axes() - back];
  }
  return box;
}

struct Contents {
  Entries entries;
  std::unique_ptr<Reader> reader;
  RunIndexes indexes;
  std::vector<Origin> origins;
  std::vector<Bytes> values;
};

class SplicedScan final : public Scan {
 public:
  SplicedScan(Contents& contents, const std::vector<Fetch>& fetches)
      : contents_(contents), fetches_(fetches) {}

  Batch next(std::int64_t target_bytes) override {
    Batch batch;
    for (; done_ < fetches_.size(); ++done_, next_cell_ = 0) {
      const Fetch& fetch = fetches_[done_];
      const Grid cells = slabs(fetch.dtype, wanted_box(fetch), kMaxBlockBytes / 2);
      for (; next_cell_ < cells.size(); ++next_cell_) {
        const Block block = {done_, fetch.dtype, cells.cell(next_cell_), batch.size};
        if (!batch.add(block, target_bytes)) return batch;
      }
    }
    return batch;
  }

  Fences fill(Batch& batch, std::span<std::byte> /*scratch*/) override {
    CheckpointSource source(*contents_.reader, contents_.indexes);
    Batch inner = {{}, batch.size, batch.buffer};
    for (const Block& block : batch.blocks) {
      const Piece& piece = fetches_[block.item].piece;
      if (piece.file == kValues) {
        std::copy_n(contents_.values[piece.ordinal].begin() + block.box.offset[0], block.size(),
                    batch.bytes_of(block).begin());
        continue;
      }
      const Origin& origin = contents_.origins[piece.ordinal];
      source.add_tensor(*origin.entry, block.dtype);
      inner.blocks.push_back({inner.blocks.size(), block.dtype,
                              translate(block.box.relative_to(piece.box), origin), block.offset});
    }
    thread_local Bytes scratch(CheckpointSource::kScratchBytes);
    return source.fill(inner, scratch);
  }

 private:
  Contents& contents_;
  const std::vector<Fetch>& fetches_;
  std::size_t done_ = 0;
  std::int64_t next_cell_ = 0;
};

}  // namespace

class Splicer::SplicedReader final : public Reader {
 public:
  Piece bytes_of_value(const Piece& piece) override {
    return {Box::whole({std::ssize(contents.values[piece.ordinal])}), kValues, piece.ordinal};
  }
  std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) override {
    return std::make_unique<SplicedScan>(contents, fetches);
  }
  void postpone_checks() override { contents.reader->postpone_checks(); }
  void finish_checks() override { contents.reader->finish_checks(); }

  Contents contents;
};

Splicer::Splicer(Checkpoint& checkpoint)
    : checkpoint_(checkpoint), reader_(std::make_unique<SplicedReader>()) {
  reader_->contents.entries = std::exchange(checkpoint.entries, {});
  reader_->contents.reader = std::move(checkpoint.reader);
}

Splicer::~Splicer() = default;

const Entries& Splicer::source() const { return reader_->contents.entries; }

const Entry& Splicer::declare(const std::string& name, DType dtype, const Dims& shape) {
  check_tensor(dtype, shape);
  const Entry wanted = {name, EntryKind::kTensor, dtype, shape, {}, {}};
  const Entry& entry = checkpoint_.entries.emplace(name, wanted).first->second;
  if (entry.dtype != dtype || entry.shape != shape) {
    fail(ErrorCode::kMismatch, "it would make {} {}, and other tensors make that {}", quote(name),
         describe(entry.kind, dtype, shape), describe(entry.kind, entry.dtype, entry.shape));
  }
  return entry;
}

void Splicer::copy(const Rows& to, const Rows& from, std::int64_t count) {
  const Box target = box_of(to, count);
  const Origin origin = {from.entry, box_of(from, count), target.axes() - to.stack.size()};
  check_box(to.entry->dtype, to.entry->shape, target);
  check_box(from.entry->dtype, from.entry->shape, origin.box);
  if (target.empty()) return;
  std::vector<Origin>& origins = reader_->contents.origins;
  checkpoint_.entries.at(to.entry->key).runs.push_back({{target, kOrigins, origins.size()}});
  origins.push_back(origin);
}

void Splicer::tie(const std::string& name, const std::string& twin) {
  Entry& entry = checkpoint_.entries[name] = checkpoint_.entries.at(twin);
  entry.key = name;
  entry.tied_to = twin;
}

void Splicer::set(const std::string& name, const Value& value) {
  std::vector<Bytes>& values = reader_->contents.values;
  const Piece piece = {{}, kValues, values.size()};
  checkpoint_.entries[name] = {name, EntryKind::kValue, DType::kU8, {}, {}, {Run{piece}}};
  values.push_back(encode_value(value));
}

void Splicer::finish() {
  check_tiling(checkpoint_.entries);
  checkpoint_.reader = std::move(reader_);
}

}  // namespace shardkeep
