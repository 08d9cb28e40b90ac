#include "formats/native/chunk_scan.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>

#include "base/errors.h"
#include "codec/checksum_copy.h"
#include "formats/memory/in_place.h"
#include "formats/memory/memory.h"
#include "formats/native/cache_trial.h"
#include "formats/native/limits.h"
#include "tensor/grid.h"

namespace shardkeep::native {
namespace {

/// A scan of fewer bytes gains nothing from direct I/O or from mappings.
constexpr std::int64_t kLeastBytes = 32 << 20;

/// A CacheTrial leaves its first batches out of the cache, which should be a small share.
constexpr std::int64_t kLeastForTrial = 256 << 20;

/// The most of a file that one batch maps. Meanwhile that counts as resident in this process.
constexpr std::int64_t kWindowBytes = 2 * kMappingUnit;

/// A batch that wants less than one part in so many of its window does not map it.
constexpr std::int64_t kSparsest = 8;

/// Shorter chunks are better read together with their neighbours.
constexpr std::int64_t kShortestLoneRead = 64 << 10;

class ChunkScan final : public Scan {
 public:
  ChunkScan(DataFiles& files, const std::vector<Fetch>& fetches)
      : files_(files), fetches_(fetches), order_(storage_order(fetches)) {}

  bool try_direct_io() override {
    if (files_.is_remote()) return direct_ = true;
    return direct_ = aligned_ = has_long_runs() && main_file()->is_cold();
  }

  std::optional<Residence> try_mapping(bool may_go_direct) override {
    if (!is_large_and_local()) return std::nullopt;
    const auto file = main_file();
    is_cold_ = file->is_cold();
    is_mapping_ = file->maps_well();
    if (!is_mapping_) return std::nullopt;
    if (!is_cold_) return Residence::kInCache;
    if (may_go_direct && piece_bytes() >= kLeastForTrial && has_long_runs())
      trial_.emplace(Clock::now());
    return Residence::kOnDisk;
  }

  void allow_in_place(MemoryLease& lease) override {
    if (!direct_ && is_large_and_local()) lease_ = &lease;
  }

  // Chunks that are neighbours in a file keep at least their distance in the buffer. For direct
  // I/O, a run of them has pages of its own there, and lies in those as it does in the file.
  Batch next(std::int64_t target_bytes) override {
    Batch batch;
    batch.is_aligned = aligned_ || (trial_ && trial_->next_is_direct());
    const bool has_window = !batch.is_aligned && (is_mapping_ || lease_ != nullptr);
    for (; has_chunk(); wanted_.pop_back()) {
      Block block = describe(wanted_.back());
      if (has_window && !batch.blocks.empty() && !in_window(batch.blocks[0], block)) break;
      block.is_in_place = has_window && can_be_in_place(block);
      block.offset = batch.size;
      if (!batch.blocks.empty() && are_neighbours(batch.blocks.back(), block)) {
        block.offset += block.file_offset - stored_end(batch.blocks.back());
      } else if (batch.is_aligned && block.size() + kAlignment <= target_bytes) {
        block.offset = round_up(batch.size, kAlignment) + block.file_offset % kAlignment;
      } else if (batch.is_aligned && !batch.blocks.empty()) {
        break;
      }
      if (!batch.add(std::move(block), target_bytes)) break;
    }
    if (batch.is_aligned) batch.size = round_up(batch.size, kAlignment);
    return batch;
  }

  Fences fill(Batch& batch, std::span<std::byte> scratch) override {
    const bool has_in_place = std::ranges::any_of(batch.blocks, &Block::is_in_place);
    const bool maps = is_mapping_ && !batch.is_aligned && (is_cold_ || has_in_place);
    const std::unique_ptr<Mapping> mapping = maps ? map(batch) : nullptr;
    if (has_in_place) fill_in_place(batch, mapping.get(), scratch);
    Fences fences;
    for_each_run(batch, [&](std::span<const Block> run) {
      if (auto fence = read_as_one(batch, run)) fences.push_back(std::move(fence));
    });
    if (trial_) trial_->record(batch.payload(), Clock::now());
    if (fences.empty()) complete(batch, scratch);
    return fences;
  }

  void complete(Batch& batch, std::span<std::byte> scratch) override {
    for_each_run(batch, [&](std::span<const Block> run) { unpack(batch, run, scratch); });
  }

 private:
  template <typename Visit>
  void for_each_run(const Batch& batch, const Visit& visit) const {
    for (std::span<const Block> rest = batch.blocks; !rest.empty();) {
      std::size_t count = 1;
      while (count < rest.size() && are_neighbours(rest[count - 1], rest[count])) ++count;
      if (!rest[0].is_in_place) visit(rest.first(count));
      rest = rest.subspan(count);
    }
  }

  std::uint64_t file_of(const Block& block) const { return fetches_[block.item].piece.file; }

  static std::int64_t stored_end(const Block& block) {
    return block.file_offset + block.encoding.length;
  }

  // It is not worth a request of its own to leave out a page that lies between two chunks.
  bool are_neighbours(const Block& first, const Block& second) const {
    const std::int64_t widest_gap = files_.is_remote() ? 4 * kAlignment : kAlignment;
    const std::int64_t gap = second.file_offset - stored_end(first);
    return file_of(first) == file_of(second) && gap >= 0 && gap < widest_gap &&
           !first.is_in_place && !second.is_in_place;
  }

  /// Of all the pieces that are read from.
  std::int64_t piece_bytes() const {
    std::int64_t bytes = 0;
    for (const Fetch& fetch : fetches_) bytes += byte_size(fetch.dtype, fetch.piece.box.extent);
    return bytes;
  }

  bool is_large_and_local() const { return !files_.is_remote() && piece_bytes() >= kLeastBytes; }

  /// That which has the most of them. There must be some.
  std::shared_ptr<const ReadableFile> main_file() const {
    std::map<std::uint64_t, std::int64_t> bytes;
    for (const Fetch& fetch : fetches_)
      bytes[fetch.piece.file] += byte_size(fetch.dtype, fetch.piece.box.extent);
    const auto most = std::ranges::max_element(bytes, {}, [](auto& row) { return row.second; });
    return files_.file(most->first);
  }

  /// The cache reads ahead, so it is better than direct I/O for short runs of chunks.
  bool has_long_runs() const {
    std::int64_t bytes = 0;
    std::int64_t in_short_runs = 0;
    for (const Fetch& fetch : fetches_) {
      const Dims wanted = wanted_box(fetch).extent;
      const Dims& stored = fetch.piece.box.extent;
      const bool whole_rows =
          wanted.empty() || std::equal(wanted.begin() + 1, wanted.end(), stored.begin() + 1);
      const std::int64_t size = byte_size(fetch.dtype, wanted);
      bytes += size;
      in_short_runs += whole_rows ? 0 : size;
    }
    return bytes >= kLeastBytes && in_short_runs <= bytes / 8;
  }

  /// Whether `block` begins in the window that begins with `first`.
  bool in_window(const Block& first, const Block& block) const {
    return file_of(first) == file_of(block) && block.file_offset >= first.file_offset &&
           block.file_offset < first.file_offset / kMappingUnit * kMappingUnit + kWindowBytes;
  }

  bool can_be_in_place(const Block& block) const {
    if (lease_ == nullptr || block.encoding.codec != Codec::kRaw) return false;
    if (!is_mapping_ && block.encoding.length < kShortestLoneRead) return false;
    const auto plan = plan_in_place(block, fetches_[block.item]);
    return plan && can_copy_with_checksum(*plan, plan->run * bit_width(block.dtype) / 8);
  }

  /// The chunks of `batch`, paged in. Null if that does not pay, or cannot be done.
  std::unique_ptr<Mapping> map(const Batch& batch) const {
    const std::int64_t start = batch.blocks[0].file_offset;
    std::int64_t end = start;
    std::int64_t wanted = 0;
    for (const Block& block : batch.blocks) {
      end = std::max(end, stored_end(block));
      wanted += block.encoding.length;
    }
    if (wanted * kSparsest < round_up(end - start, kMappingUnit)) return nullptr;
    auto mapping = files_.file(file_of(batch.blocks[0]))->map(start, end - start);
    if (!mapping) return nullptr;
    for (const Block& block : batch.blocks)
      mapping->page_in(block.file_offset, block.encoding.length);
    return mapping;
  }

  // The lease is taken only once the bytes are in memory, so that a call can give up on a disk.
  void fill_in_place(const Batch& batch, const Mapping* mapping,
                     std::span<std::byte> scratch) const {
    const auto file = files_.file(file_of(batch.blocks[0]));
    const auto delivers = [&](const Block& block, ByteSpan bytes) {
      auto plan = plan_in_place(block, fetches_[block.item]);
      if (!plan) return false;
      plan->from = bytes.data();
      const std::int64_t run_bytes = plan->run * bit_width(block.dtype) / 8;
      const auto use = lease_->use();
      return copy_with_checksum(*std::move(plan), run_bytes) == block.checksum;
    };
    for (const Block& block : batch.blocks) {
      if (!block.is_in_place) continue;
      if (mapping != nullptr &&
          delivers(block, mapping->bytes(block.file_offset, block.encoding.length)))
        continue;
      // Unlike a mapping, a read says what is wrong with the file.
      const std::span bytes = scratch.first(block.encoding.length);
      file->read(block.file_offset, bytes);
      if (!delivers(block, bytes)) refuse(block, "has the wrong checksum");
    }
  }

  std::unique_ptr<Fence> read_as_one(const Batch& batch, std::span<const Block> run) {
    const auto file = files_.file(file_of(run[0]));
    const std::int64_t lead = batch.is_aligned ? run[0].offset % kAlignment : 0;
    const std::int64_t start = run[0].file_offset - lead;
    std::int64_t length = stored_end(run.back()) - start;
    if (batch.is_aligned) length = std::min(round_up(length, kAlignment), file->size() - start);
    const std::span range = batch.buffer.subspan(run[0].offset - lead, length);
    if (direct_ || batch.is_aligned) return file->read_direct(start, range);
    file->read(start, range);
    return nullptr;
  }

  // No chunk is read to later than its place, so from the last one back each can expand into that.
  void unpack(const Batch& batch, std::span<const Block> run, std::span<std::byte> scratch) const {
    const auto stored = [&](const Block& block) {
      return batch.buffer.subspan(run[0].offset + block.file_offset - run[0].file_offset,
                                  block.encoding.length);
    };
    for (const Block& block : run) {
      if (checksum(stored(block)) != block.checksum) refuse(block, "has the wrong checksum");
    }
    for (std::size_t i = run.size(); i-- > 0;) {
      const Block& block = run[i];
      try {
        expand_chunk(block.encoding.codec, stored(block), batch.bytes_of(block), scratch);
      } catch (const Error& error) {
        refuse(block, fmt::format("is malformed: {}", error.what()));
      }
    }
  }

  [[noreturn]] void refuse(const Block& block, std::string_view fault) const {
    fail(ErrorCode::kCorrupt, "{} is damaged: the chunk at byte {}, which holds {} {}, {}",
         quote(files_.path(file_of(block))), block.file_offset, quote(*fetches_[block.item].key),
         to_string(block.box), fault);
  }

  /// Moves on to the next piece if the current one has no chunks left.
  bool has_chunk() {
    while (wanted_.empty() && started_ < order_.size()) {
      item_ = order_[started_++];
      const Fetch& fetch = fetches_[item_];
      footer_ = files_.footer(fetch.piece.file);
      const PackedFooter::Found piece = files_.locate(fetch, *footer_);
      first_chunk_ = piece.first_chunk;
      grid_ = Grid(fetch.piece.box, piece.shapes->chunk_shape);
      for (const BoxView& target : fetch.targets) {
        for (const std::int64_t number : grid_.overlapping(target.box)) wanted_.push_back(number);
      }
      std::ranges::sort(wanted_, std::greater());
      wanted_.erase(std::unique(wanted_.begin(), wanted_.end()), wanted_.end());
    }
    return !wanted_.empty();
  }

  Block describe(std::int64_t number) {
    const auto [page, row] = std::div(first_chunk_ + number, footer_->chunks_per_page());
    const StoredRange chunk = (*files_.page(fetches_[item_].piece.file, *footer_, page))[row];
    Block block = {.item = item_,
                   .dtype = fetches_[item_].dtype,
                   .box = grid_.cell(number),
                   .file_offset = chunk.offset,
                   .checksum = chunk.checksum,
                   .encoding = {chunk.codec, static_cast<std::int32_t>(chunk.length)}};
    const std::int64_t size = block.size();
    if (size > kMaxChunkBytes ||
        (chunk.codec == Codec::kRaw ? chunk.length != size : chunk.length >= size)) {
      refuse(block, "has the wrong length");
    }
    return block;
  }

  DataFiles& files_;
  const std::vector<Fetch>& fetches_;
  const std::vector<std::size_t> order_;
  std::size_t started_ = 0;
  bool direct_ = false;
  bool aligned_ = false;          ///< As direct reads from a disk have to be.
  MemoryLease* lease_ = nullptr;  ///< If blocks may be in place.
  bool is_mapping_ = false;
  bool is_cold_ = false;
  std::optional<CacheTrial> trial_;

  // The current piece.
  std::size_t item_ = 0;
  std::shared_ptr<const PackedFooter> footer_;
  std::int64_t first_chunk_ = 0;
  Grid grid_ = {{}, {}};
  std::vector<std::int64_t> wanted_;  ///< The numbers of its remaining chunks, last first.
};

}  // namespace

std::unique_ptr<Scan> scan_chunks(DataFiles& files, const std::vector<Fetch>& fetches) {
  return std::make_unique<ChunkScan>(files, fetches);
}

}  // namespace shardkeep::native
