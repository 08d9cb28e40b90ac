#include "formats/native/data_reader.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <map>
#include <set>

#include "base/parallel.h"
#include "codec/value_codec.h"
#include "formats/damage.h"
#include "formats/native/manifest.h"
#include "formats/native/packed_footer.h"
#include "storage/file_cache.h"
#include "storage/files.h"
#include "tensor/grid.h"

namespace shardkeep::native {
namespace {

using Page = std::vector<StoredRange>;

/// An open object costs no descriptor.
constexpr std::int64_t kRemoteOpenFiles = 4096;

class DataReader final : public Reader {
 public:
  DataReader(Storage& storage, Path folder, std::string save_id, FileTable files,
             std::int64_t cache_bytes)
      : storage_(storage),
        folder_(std::move(folder)),
        save_id_(std::move(save_id)),
        files_(std::move(files)),
        profile_(storage.profile(folder_)),
        cache_bytes_(cache_bytes),
        open_(profile_.is_remote ? kRemoteOpenFiles : kMaxOpenFiles),
        footers_(cache_bytes_),
        pages_(cache_bytes_) {}

  bool is_remote() const { return profile_.is_remote; }

  Piece bytes_of_value(const Piece& piece) override {
    const auto contents = footer(piece.file);
    return parsing(path(piece.file), [&] {
      const Dims& extent = contents->find(piece.ordinal).shapes->extent;
      if (extent.size() != 1 || extent[0] > record(piece.file).length) {
        fail(ErrorCode::kCorrupt, "a value has the shape {}", to_string(extent));
      }
      check_limit("bytes in a value", extent[0], kMaxValueBytes);
      return Piece{Box::whole(extent), piece.file, piece.ordinal};
    });
  }

  std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) override;

  void open_ahead(const std::function<void()>& tick) override {
    if (!is_remote()) return;
    std::vector<std::uint64_t> ids;
    std::int64_t bytes = 0;
    for (const auto& [id, row] : files_) {
      bytes += row.footer_length;
      if (bytes <= cache_bytes_) ids.push_back(id);
    }
    parallel_for(ids.size(), profile_.requests_in_flight, [&](std::size_t i) {
      footer(ids[i]);
      tick();
    });
  }

  void check_ahead(const std::vector<Fetch>& fetches, const std::function<void()>& tick) override {
    if (!is_remote()) return;
    std::set<std::pair<std::uint64_t, std::int64_t>> wanted;
    std::int64_t bytes = 0;
    for (const std::size_t i : storage_order(fetches)) {
      if (bytes > cache_bytes_ / 2) break;
      for_each_page_of(fetches[i], [&](const PackedFooter& contents, std::int64_t number) {
        if (wanted.emplace(fetches[i].piece.file, number).second)
          bytes += contents.pages()[number].length;
      });
    }
    const std::vector places(wanted.begin(), wanted.end());
    parallel_for(places.size(), profile_.requests_in_flight, [&](std::size_t i) {
      page(places[i].first, *footer(places[i].first), places[i].second);
      tick();
    });
  }

  void check(const Fetch& fetch) override {
    for_each_page_of(fetch, [&](const PackedFooter& contents, std::int64_t number) {
      page(fetch.piece.file, contents, number);
    });
  }

  std::optional<Dims> chunk_shape(const Fetch& fetch) override {
    return locate(fetch, *footer(fetch.piece.file)).shapes->chunk_shape;
  }

  std::vector<std::string> check_remainder() override {
    std::vector<std::string> faults;
    for (const auto& row : files_) {
      if (const auto error = error_from([&] { check_padding(row.second); })) {
        if (error->code() == ErrorCode::kReplaced) throw Error(*error);
        faults.emplace_back(error->what());
      }
    }
    return faults;
  }

  Path path(std::uint64_t id) const { return folder_ / record(id).name_in(save_id_); }

  std::shared_ptr<const ReadableFile> file(std::uint64_t id) {
    return open_.get(id, 1, [&] {
      return open_file_of(storage_, folder_, save_id_, record(id).name_in(save_id_),
                          record(id).length, record(id).footer_length);
    });
  }

  std::shared_ptr<const PackedFooter> footer(std::uint64_t id) {
    const DataFile& row = record(id);
    const auto load = [&] {
      const std::int64_t data_length = row.length - row.footer_length;
      const Bytes bytes = read_exactly(id, data_length, row.footer_length);
      return parsing(path(id), [&] {
        if (checksum(bytes) != row.footer_checksum) {
          fail(ErrorCode::kCorrupt, "the checksum of its footer is wrong");
        }
        return std::make_shared<PackedFooter>(decode_footer(bytes, data_length));
      });
    };
    return footers_.get_weighed(id, load, std::mem_fn(&PackedFooter::memory));
  }

  std::shared_ptr<const Page> page(std::uint64_t id, const PackedFooter& contents,
                                   std::int64_t number) {
    const StoredRange& place = contents.pages()[number];
    return pages_.get({id, number}, place.length, [&] {
      const Bytes bytes = read_exactly(id, place.offset, place.length);
      return parsing(path(id), [&] {
        if (checksum(bytes) != place.checksum) {
          fail(ErrorCode::kCorrupt, "the list of chunks at byte {} has the wrong checksum",
               place.offset);
        }
        const std::int64_t data_length = record(id).length - record(id).footer_length;
        return std::make_shared<Page>(decode_page(bytes, contents.chunks_in(number), data_length));
      });
    });
  }

  /// The footer's record of a piece, once it is known to agree with the index.
  PackedFooter::Found locate(const Fetch& fetch, const PackedFooter& contents) const {
    return parsing(path(fetch.piece.file), [&] {
      const PackedFooter::Found found = contents.find(fetch.piece.ordinal);
      if (found.shapes->extent != fetch.piece.box.extent) {
        fail(ErrorCode::kCorrupt, "its piece of {} has the wrong shape", quote(*fetch.key));
      }
      check_box(fetch.dtype, found.shapes->extent, Box::whole(found.shapes->chunk_shape));
      return found;
    });
  }

 private:
  const DataFile& record(std::uint64_t id) const {
    const auto found = files_.find(id);
    if (found == files_.end()) {
      fail(ErrorCode::kCorrupt, "the index of {} is damaged: it has no file {}", quote(folder_),
           id);
    }
    return found->second;
  }

  /// The cache of a remote file would fetch the chunks around it too.
  Bytes read_exactly(std::uint64_t id, std::int64_t offset, std::int64_t length) {
    if (!is_remote()) return read_bytes(*file(id), offset, length);
    Bytes bytes(length);
    if (const auto fence = file(id)->read_direct(offset, bytes)) fence->wait();
    return bytes;
  }

  /// Calls `visit` with the footer of `fetch`, and the number of each page that it needs.
  template <typename Visit>
  void for_each_page_of(const Fetch& fetch, const Visit& visit) {
    const auto contents = footer(fetch.piece.file);
    const PackedFooter::Found piece = locate(fetch, *contents);
    const Grid grid(fetch.piece.box, piece.shapes->chunk_shape);
    std::int64_t visited = -1;
    for (const BoxView& target : fetch.targets) {
      for (const std::int64_t number : grid.overlapping(target.box)) {
        const std::int64_t listed_in = (piece.first_chunk + number) / contents->chunks_per_page();
        if (std::exchange(visited, listed_in) != listed_in) visit(*contents, listed_in);
      }
    }
  }

  void check_padding(const DataFile& row) {
    const auto contents = footer(row.id);
    std::int64_t position = 0;
    const auto check_up_to = [&](std::int64_t end) {
      for (; position < end; position += kAlignment) {
        const Bytes gap = read_bytes(*file(row.id), position, std::min(end - position, kAlignment));
        if (gap != Bytes(gap.size())) {
          fail(ErrorCode::kCorrupt, "{} is damaged: the padding at byte {} is not zero",
               quote(path(row.id)), position);
        }
      }
    };
    auto next_page = contents->pages().begin();
    const auto pass = [&](const StoredRange& used) {
      check_up_to(used.offset);
      position = used.offset + used.length;
    };
    const auto pass_pages_before = [&](std::int64_t end) {
      while (next_page != contents->pages().end() && next_page->offset < end) pass(*next_page++);
    };
    for (std::int64_t number = 0; number < std::ssize(contents->pages()); ++number) {
      const auto chunks = page(row.id, *contents, number);
      for (const StoredRange& chunk : *chunks) {
        pass_pages_before(chunk.offset);
        pass(chunk);
      }
    }
    pass_pages_before(row.length);
    check_up_to(row.length - row.footer_length);
  }

  Storage& storage_;
  const Path folder_;
  const std::string save_id_;
  const FileTable files_;
  const StorageProfile profile_;
  const std::int64_t cache_bytes_;
  FileCache<ReadableFile> open_;
  FileCache<PackedFooter> footers_;
  FileCache<Page, std::pair<std::uint64_t, std::int64_t>> pages_;
};

class ChunkScan final : public Scan {
 public:
  ChunkScan(DataReader& reader, const std::vector<Fetch>& fetches)
      : reader_(reader), fetches_(fetches), order_(storage_order(fetches)) {}

  // The cache reads ahead, so it is better for short runs of chunks.
  bool try_direct_io() override {
    if (reader_.is_remote()) return direct_ = true;
    constexpr std::int64_t kLeastBytes = 32 << 20;
    std::map<std::uint64_t, std::int64_t> in_long_runs;  // By file.
    std::int64_t bytes = 0;
    std::int64_t in_short_runs = 0;
    for (const Fetch& fetch : fetches_) {
      const Dims wanted = wanted_box(fetch).extent;
      const Dims& stored = fetch.piece.box.extent;
      const bool whole_rows =
          wanted.empty() || std::equal(wanted.begin() + 1, wanted.end(), stored.begin() + 1);
      const std::int64_t size = byte_size(fetch.dtype, wanted);
      (whole_rows ? in_long_runs[fetch.piece.file] : in_short_runs) += size;
      bytes += size;
    }
    if (bytes < kLeastBytes || in_short_runs > bytes / 8) return false;
    const auto most =
        std::ranges::max_element(in_long_runs, {}, [](const auto& row) { return row.second; });
    return direct_ = aligned_ = reader_.file(most->first)->is_cold();
  }

  // Chunks that are neighbours in a file keep at least their distance in the buffer. For direct
  // I/O, a run of them has pages of its own there, and lies in those as it does in the file.
  Batch next(std::int64_t target_bytes) override {
    Batch batch;
    for (; has_chunk(); wanted_.pop_back()) {
      Block block = describe(wanted_.back());
      block.offset = batch.size;
      if (!batch.blocks.empty() && are_neighbours(batch.blocks.back(), block)) {
        block.offset += block.file_offset - stored_end(batch.blocks.back());
      } else if (aligned_ && block.size() + kAlignment <= target_bytes) {
        block.offset = round_up(batch.size, kAlignment) + block.file_offset % kAlignment;
      } else if (aligned_ && !batch.blocks.empty()) {
        break;
      }
      if (!batch.add(std::move(block), target_bytes)) break;
    }
    if (aligned_) batch.size = round_up(batch.size, kAlignment);
    return batch;
  }

  Fences fill(Batch& batch, std::span<std::byte> scratch) override {
    Fences fences;
    for_each_run(batch, [&](std::span<const Block> run) {
      if (auto fence = read_as_one(batch, run)) fences.push_back(std::move(fence));
    });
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
      visit(rest.first(count));
      rest = rest.subspan(count);
    }
  }

  std::uint64_t file_of(const Block& block) const { return fetches_[block.item].piece.file; }

  static std::int64_t stored_end(const Block& block) {
    return block.file_offset + block.encoding.length;
  }

  // It is not worth a request of its own to leave out a page that lies between two chunks.
  bool are_neighbours(const Block& first, const Block& second) const {
    const std::int64_t widest_gap = reader_.is_remote() ? 4 * kAlignment : kAlignment;
    const std::int64_t gap = second.file_offset - stored_end(first);
    return file_of(first) == file_of(second) && gap >= 0 && gap < widest_gap;
  }

  std::unique_ptr<Fence> read_as_one(const Batch& batch, std::span<const Block> run) {
    const auto file = reader_.file(file_of(run[0]));
    const std::int64_t lead = aligned_ ? run[0].offset % kAlignment : 0;
    const std::int64_t start = run[0].file_offset - lead;
    std::int64_t length = stored_end(run.back()) - start;
    if (aligned_) length = std::min(round_up(length, kAlignment), file->size() - start);
    const std::span range = batch.buffer.subspan(run[0].offset - lead, length);
    if (direct_) return file->read_direct(start, range);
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
         quote(reader_.path(file_of(block))), block.file_offset, quote(*fetches_[block.item].key),
         to_string(block.box), fault);
  }

  /// Moves on to the next piece if the current one has no chunks left.
  bool has_chunk() {
    while (wanted_.empty() && started_ < order_.size()) {
      item_ = order_[started_++];
      const Fetch& fetch = fetches_[item_];
      footer_ = reader_.footer(fetch.piece.file);
      const PackedFooter::Found piece = reader_.locate(fetch, *footer_);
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
    const StoredRange chunk = (*reader_.page(fetches_[item_].piece.file, *footer_, page))[row];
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

  DataReader& reader_;
  const std::vector<Fetch>& fetches_;
  const std::vector<std::size_t> order_;
  std::size_t started_ = 0;
  bool direct_ = false;
  bool aligned_ = false;  ///< As direct reads from a disk have to be.

  // The current piece.
  std::size_t item_ = 0;
  std::shared_ptr<const PackedFooter> footer_;
  std::int64_t first_chunk_ = 0;
  Grid grid_ = {{}, {}};
  std::vector<std::int64_t> wanted_;  ///< The numbers of its remaining chunks, last first.
};

std::unique_ptr<Scan> DataReader::scan(const std::vector<Fetch>& fetches) {
  return std::make_unique<ChunkScan>(*this, fetches);
}

}  // namespace

std::unique_ptr<Reader> open_data(Storage& storage, Path folder, std::string save_id,
                                  FileTable files, std::int64_t cache_bytes) {
  return std::make_unique<DataReader>(storage, std::move(folder), std::move(save_id),
                                      std::move(files), cache_bytes);
}

std::int64_t cache_memory(const FileTable& files, std::int64_t cache_bytes) {
  std::int64_t footers = 0;
  std::int64_t pages = 0;
  for (const auto& [id, file] : files) {
    // A piece is one chunk, and one more for each 64 KiB at the most.
    const std::int64_t listed = file.footer_length / 2 + file.length / 2048;
    footers += std::min(file.footer_length, cache_bytes - footers);
    pages += std::min(listed, cache_bytes / 3 * 4 - pages);
  }
  return footers + pages;
}

}  // namespace shardkeep::native
