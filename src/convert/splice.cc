#include "convert/splice.h"

#include <algorithm>
#include <set>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "codec/value_codec.h"
#include "convert/edit.h"
#include "formats/checkpoint_source.h"
#include "plan/reserved_keys.h"
#include "tensor/copy.h"
#include "tensor/grid.h"

namespace shardkeep {
namespace {

/// What the ordinal of a piece counts.
enum FileId : std::uint8_t { kOrigins, kValues, kComputations };

struct Origin {
  const Entry* entry;
  BoxMap map;  ///< From the piece to `entry`.
};

Box box_of(const Splicer::Rows& rows, std::int64_t count) {
  Box box = Box::whole(rows.entry->shape);
  std::ranges::copy(rows.stack, box.offset.begin());
  std::fill_n(box.extent.begin(), rows.stack.size(), 1);
  box.offset.at(rows.axis()) = rows.first;
  box.extent.at(rows.axis()) = count;
  return box;
}

/// Scratch space that a thread uses again and again. A read through one Splicer into another needs
/// two at once.
class SpliceScratch {
 public:
  SpliceScratch() {
    if (idle().empty()) idle().push_back(std::make_unique_for_overwrite<Space>());
    space_ = std::move(idle().back());
    idle().pop_back();
  }
  ~SpliceScratch() { idle().push_back(std::move(space_)); }

  std::span<std::byte> bytes() const { return *space_; }

 private:
  using Space = std::array<std::byte, CheckpointSource::kScratchBytes>;

  static std::vector<std::unique_ptr<Space>>& idle() {
    thread_local std::vector<std::unique_ptr<Space>> spaces;
    return spaces;
  }

  std::unique_ptr<Space> space_;
};

/// `block` of `batch` has been filled in the row-major order of its origin.
void transpose(const Batch& batch, const Block& block, const Origin& origin,
               std::span<std::byte> scratch) {
  copy_bytes(batch.bytes_of(block), scratch.data());
  const View read = dense_view(scratch.data(), block.dtype, origin.map.apply(block.box).extent);
  copy_elements(batch.box_view_of(block).view, origin.map.inverse().apply(read));
}

struct Contents {
  Entries entries;
  std::unique_ptr<Reader> reader;
  RunIndexes indexes;
  std::vector<Origin> origins;
  std::vector<Bytes> values;
  std::vector<Splicer::Computation> computations;
};

class SplicedScan final : public Scan {
 public:
  SplicedScan(Contents& contents, const std::vector<Fetch>& fetches)
      : contents_(contents), fetches_(fetches) {}

  Batch next(std::int64_t target_bytes) override {
    Batch batch;
    for (; done_ < fetches_.size(); ++done_, next_cell_ = 0) {
      const Fetch& fetch = fetches_[done_];
      const Grid cells = slabs(fetch.dtype, wanted_box(fetch), kMaxBlockBytes);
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
      if (piece.file == kComputations) {
        contents_.computations[piece.ordinal](batch.box_view_of(block));
        continue;
      }
      const Origin& origin = contents_.origins[piece.ordinal];
      source.add_tensor(*origin.entry, block.dtype);
      inner.blocks.push_back(
          {inner.blocks.size(), block.dtype, origin.map.apply(block.box), block.offset});
    }
    if (inner.blocks.empty()) return {};
    const SpliceScratch scratch;
    source.fill(inner, scratch.bytes());
    for (const Block& block : batch.blocks) {
      const Piece& piece = fetches_[block.item].piece;
      if (piece.file != kOrigins) continue;
      const Origin& origin = contents_.origins[piece.ordinal];
      if (!origin.map.keeps_order()) transpose(batch, block, origin, scratch.bytes());
    }
    return {};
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

BoxMap Splicer::map_rows(const Rows& to, const Rows& from, std::int64_t count) {
  BoxMap map = {box_of(from, count), box_of(to, count), Dims(to.stack.size(), BoxMap::kNoAxis)};
  for (auto axis = std::ssize(from.stack); axis < std::ssize(from.entry->shape); ++axis)
    map.axes.push_back(axis);
  if (to.is_transposed != from.is_transposed)
    std::reverse(map.axes.begin() + std::ssize(to.stack), map.axes.end());
  return map;
}

void Splicer::copy(const Entry& to, const Entry& from, const BoxMap& map) {
  check_box(to.dtype, to.shape, map.to);
  check_box(from.dtype, from.shape, map.from);
  map.check(from.shape, to.shape);
  if (!map.keeps_order() && group_size(from.dtype) > 1)
    fail(ErrorCode::kUnsupported, "{} is packed, and cannot be transposed", quote(from.key));
  if (map.to.empty()) return;
  std::vector<Origin>& origins = reader_->contents.origins;
  checkpoint_.entries.at(to.key).runs.push_back({{map.to, kOrigins, origins.size()}});
  origins.push_back({&from, map.inverse()});
}

void Splicer::compute(const Entry& to, const Box& box, Computation computation) {
  check_box(to.dtype, to.shape, box);
  if (box.empty()) return;
  std::vector<Computation>& computations = reader_->contents.computations;
  checkpoint_.entries.at(to.key).runs.push_back({{box, kComputations, computations.size()}});
  computations.push_back(std::move(computation));
}

Splicer::BoxReader Splicer::box_reader() const {
  return [&contents = reader_->contents](const Entry& entry, const Box& box) {
    CheckpointSource source(*contents.reader, contents.indexes);
    source.add_tensor(entry, entry.dtype);
    Bytes bytes(byte_size(entry.dtype, box.extent));
    Batch batch = {{{0, entry.dtype, box}}, std::ssize(bytes), bytes};
    source.fill(batch, SpliceScratch().bytes());
    return bytes;
  };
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

void apply_splices(Checkpoint& checkpoint, const std::vector<Splice>& splices) {
  std::set<Key> used;
  for (const Splice& splice : splices) used.insert(splice.from);
  std::erase_if(checkpoint.entries, [&](const auto& keyed) {
    const auto copies = RankCopiesKey::parse(keyed.first);
    return !used.contains(copies ? copies->original : keyed.first);
  });
  drop_rank_copies(checkpoint.entries, false);
  checkpoint.unreadable.clear();  // They are no tensors.

  Splicer splicer(checkpoint);
  for (const Splice& splice : splices) {
    const auto found = splicer.source().find(splice.from);
    if (found == splicer.source().end() || found->second.kind != EntryKind::kTensor ||
        found->second.shape != splice.from_shape) {
      fail(ErrorCode::kMismatch, "the source has no tensor {} of shape {}", quote(splice.from),
           to_string(splice.from_shape));
    }
    const Entry& from = found->second;
    splicer.copy(splicer.declare(splice.to.to_string(), from.dtype, splice.to_shape), from,
                 splice.map);
  }
  splicer.finish();
}

}  // namespace shardkeep
