#include "formats/native/data_reader.h"

#include <algorithm>
#include <functional>
#include <set>

#include "base/parallel.h"
#include "codec/value_codec.h"
#include "formats/damage.h"
#include "formats/native/chunk_scan.h"
#include "formats/native/manifest.h"
#include "storage/file_cache.h"
#include "storage/files.h"
#include "tensor/grid.h"

namespace shardkeep::native {
namespace {

/// An open object costs no descriptor.
constexpr std::int64_t kRemoteOpenFiles = 4096;

class DataReader final : public Reader, public DataFiles {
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

  bool is_remote() const override { return profile_.is_remote; }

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

  std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) override {
    return scan_chunks(*this, fetches);
  }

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

  Path path(std::uint64_t id) const override { return folder_ / record(id).name_in(save_id_); }

  std::shared_ptr<const ReadableFile> file(std::uint64_t id) override {
    return open_.get(id, 1, [&] {
      return open_file_of(storage_, folder_, save_id_, record(id).name_in(save_id_),
                          record(id).length, record(id).footer_length);
    });
  }

  std::shared_ptr<const PackedFooter> footer(std::uint64_t id) override {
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
                                   std::int64_t number) override {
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

  PackedFooter::Found locate(const Fetch& fetch, const PackedFooter& contents) const override {
    const auto file_path = [&] { return path(fetch.piece.file); };
    return parsing(file_path, [&] {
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
