#include "scale/late_reader.h"

#include "scale/heap.h"
#include "storage/posix/storage.h"

namespace shardkeep::scale {
namespace {

class OwningScan final : public Scan {
 public:
  OwningScan(std::unique_ptr<Reader> reader, const std::vector<Fetch>& fetches)
      : reader_(std::move(reader)) {
    for (const std::size_t i : storage_order(fetches)) reader_->check(fetches[i]);
    scan_ = reader_->scan(fetches);
  }

  OwningScan(const OwningScan&) = delete;
  OwningScan& operator=(const OwningScan&) = delete;

  /// A real rank keeps its reader to the end of the load, so this one goes on paying for it.
  ~OwningScan() override {
    scan_.reset();
    const Charge none(nullptr);
    reader_.reset();
  }

  Batch next(std::int64_t target_bytes) override { return scan_->next(target_bytes); }
  Fences fill(Batch& batch, std::span<std::byte> scratch) override {
    return scan_->fill(batch, scratch);
  }

 private:
  std::unique_ptr<Reader> reader_;
  std::unique_ptr<Scan> scan_;
};

class LateReader final : public Reader {
 public:
  LateReader(Storage& storage, Path folder, std::string save_id, native::FileTable files,
             std::int64_t cache_bytes)
      : storage_(storage),
        folder_(std::move(folder)),
        save_id_(std::move(save_id)),
        files_(std::move(files)),
        cache_bytes_(cache_bytes) {}

  Piece bytes_of_value(const Piece& piece) override {
    return {Box::whole(
                peek(piece, [&](Reader& real) { return real.bytes_of_value(piece).box.extent; })),
            piece.file, piece.ordinal};
  }

  std::optional<Dims> chunk_shape(const Fetch& fetch) override {
    return peek(fetch.piece, [&](Reader& real) { return *real.chunk_shape(fetch); });
  }

  std::unique_ptr<Scan> scan(const std::vector<Fetch>& fetches) override {
    return std::make_unique<OwningScan>(
        native::open_data(storage_, folder_, save_id_, files_, cache_bytes_), fetches);
  }

 private:
  /// The scan will read the footer, and be charged for it. Until then the ranks share the last one.
  Dims peek(const Piece& piece, const std::function<Dims(Reader&)>& look) const {
    static const auto storage = posix_storage();
    static std::pair<std::uint64_t, std::unique_ptr<Reader>> last;
    static Dims seen;
    {
      const Charge none(nullptr);
      if (!last.second || last.first != piece.file) {
        last = {piece.file, native::open_data(*storage, folder_, save_id_,
                                              {{piece.file, files_.at(piece.file)}}, 0)};
      }
      seen = look(*last.second);
    }
    return seen;
  }

  Storage& storage_;
  const Path folder_;
  const std::string save_id_;
  const native::FileTable files_;
  const std::int64_t cache_bytes_;
};

}  // namespace

std::unique_ptr<Reader> open_data_late(Storage& storage, Path folder, std::string save_id,
                                       native::FileTable files, std::int64_t cache_bytes) {
  return std::make_unique<LateReader>(storage, std::move(folder), std::move(save_id),
                                      std::move(files), cache_bytes);
}

}  // namespace shardkeep::scale
