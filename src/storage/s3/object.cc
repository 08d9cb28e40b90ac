#include "storage/s3/object.h"

#include <atomic>
#include <cstdlib>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "base/mutex.h"
#include "storage/file_cache.h"

namespace shardkeep::s3 {
namespace {

constexpr std::int64_t kBlockBytes = 1 << 20;
constexpr std::int64_t kCachedBlocks = 32;
constexpr std::int64_t kMostBlocksAhead = 7;

/// One version of an object.
struct Version {
  std::shared_ptr<Client> client;
  Path path;
  std::string tag;
};

class RangeRead final : public Fence {
 public:
  RangeRead(std::shared_ptr<const Version> object, std::int64_t offset, std::span<std::byte> buffer)
      : object_(std::move(object)),
        length_(std::ssize(buffer)),
        call_(*object_->client,
              {.operation = kGet,
               .path = object_->path,
               .headers = {{"Range", fmt::format("bytes={}-{}", offset, offset + length_ - 1)}},
               .destination = buffer}) {}

  void wait() override {
    const Response& response = call_.wait();
    const bool is_other = response.is_ok() ? response.header("etag") != object_->tag
                                           : response.status == 412 || response.status == 416;
    if (is_other || response.is_absent()) {
      fail(ErrorCode::kReplaced, "{} was {} while it was being read", quote(object_->path),
           is_other ? "replaced" : "removed");
    }
    if (response.ok().received != length_) {
      fail(ErrorCode::kStorage, "cannot read {}: the server sent {} bytes in place of {}",
           quote(object_->path), response.received, length_);
    }
  }

 private:
  const std::shared_ptr<const Version> object_;
  const std::int64_t length_;
  Call call_;
};

class CachedBlock {
 public:
  CachedBlock(std::shared_ptr<const Version> object, std::int64_t offset, std::size_t length)
      : bytes_(std::make_unique_for_overwrite<std::byte[]>(length)),
        read_(std::move(object), offset, {bytes_.get(), length}) {}

  const std::byte* await() const {
    const MutexLock lock(mutex_);
    read_.wait();
    return bytes_.get();
  }

  /// True only the first time.
  bool mark_used() const { return !is_used_.exchange(true); }

 private:
  const std::unique_ptr<std::byte[]> bytes_;
  mutable std::atomic<bool> is_used_ = false;
  mutable Mutex mutex_;
  mutable RangeRead read_ GUARDED_BY(mutex_);
};

}  // namespace

/// By the Version, which its blocks keep alive, and the number of the block.
class BlockCache : public FileCache<CachedBlock, std::pair<const Version*, std::int64_t>> {
  using FileCache::FileCache;
};

namespace {

class StoredObject final : public ReadableFile {
 public:
  StoredObject(Version version, std::shared_ptr<BlockCache> cache, Tail tail)
      : version_(std::make_shared<Version>(std::move(version))),
        cache_(std::move(cache)),
        size_(tail.object_bytes),
        tail_(std::move(tail.bytes)) {}

  std::int64_t size() const override { return size_; }
  std::uint64_t stamp() const override { return checksum(bytes_of(version_->tag)); }
  bool is_cold() const override { return true; }

  void read(std::int64_t offset, std::span<std::byte> buffer) const override {
    if (needs_no_request(offset, buffer)) return;
    const std::int64_t last = (offset + std::ssize(buffer) - 1) / kBlockBytes;
    while (!buffer.empty()) {
      const auto [number, within] = std::div(offset, kBlockBytes);
      const auto wanted = block(number);
      if (wanted->mark_used()) read_ahead(number, last);
      const std::int64_t length = std::min(std::ssize(buffer), kBlockBytes - within);
      std::copy_n(wanted->await() + within, length, buffer.begin());
      offset += length;
      buffer = buffer.subspan(length);
    }
  }

  std::unique_ptr<Fence> read_direct(std::int64_t offset,
                                     std::span<std::byte> buffer) const override {
    if (needs_no_request(offset, buffer)) return nullptr;
    return std::make_unique<RangeRead>(version_, offset, buffer);
  }

 private:
  /// Fills `buffer` if the tail has it. A large tail is kept only until it has been read whole.
  bool needs_no_request(std::int64_t offset, std::span<std::byte> buffer) const {
    if (buffer.empty()) return true;
    if (offset < 0 || std::ssize(buffer) > size_ - offset)
      fail(ErrorCode::kCorrupt, "{} is cut short at byte {}", quote(version_->path), size_);
    const MutexLock lock(mutex_);
    const std::int64_t within = offset - (size_ - std::ssize(tail_));
    if (within < 0) return false;
    copy_bytes(bytes_of(tail_).subspan(within, buffer.size()), buffer.data());
    if (buffer.size() == tail_.size()) std::string().swap(tail_);
    return true;
  }

  std::shared_ptr<const CachedBlock> block(std::int64_t number) const {
    return cache_->get({version_.get(), number}, 1, [&] {
      const std::int64_t start = number * kBlockBytes;
      return std::make_shared<CachedBlock>(version_, start, std::min(kBlockBytes, size_ - start));
    });
  }

  // Several threads may each be reading in order, so a jump only weakens the trend.
  void read_ahead(std::int64_t number, std::int64_t last_wanted) const {
    const bool follows = cache_->contains({version_.get(), number - 1});
    const std::int64_t trend = trend_ =
        follows ? std::min(trend_ + 1, 4 * kMostBlocksAhead) : trend_ * 3 / 4;
    const std::int64_t last = std::min({std::max(last_wanted, number + (trend + 2) / 4),
                                        number + kMostBlocksAhead, (size_ - 1) / kBlockBytes});
    while (number < last) block(++number);
  }

  const std::shared_ptr<const Version> version_;
  const std::shared_ptr<BlockCache> cache_;
  const std::int64_t size_;
  mutable std::atomic<std::int64_t> trend_ = 0;  ///< About how many blocks have come in order.
  mutable Mutex mutex_;
  mutable std::string tail_ GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<BlockCache> make_block_cache() {
  return std::make_shared<BlockCache>(kCachedBlocks);
}

Tail read_tail(Client& client, const Path& path, std::int64_t length) {
  const std::string range = fmt::format("bytes=-{}", std::max<std::int64_t>(length, 1));
  Response response = client.send({kGet, path, {}, {{"Range", range}}});
  if (response.status == 416) response = client.send({kGet, path});  // It is empty.
  const std::string extent = response.ok().header("content-range");  // "bytes 5-9/10"
  const std::int64_t size = extent.empty()
                                ? std::ssize(response.body)
                                : std::strtoll(&extent[extent.find('/') + 1], nullptr, 10);
  if (size < std::ssize(response.body))
    fail(ErrorCode::kStorage, "cannot read {}: the server does not say its size", quote(path));
  return {size, response.header("etag"), std::move(response.body)};
}

std::unique_ptr<ReadableFile> open_object(std::shared_ptr<Client> client,
                                          std::shared_ptr<BlockCache> cache, const Path& path,
                                          std::int64_t tail_bytes) {
  Tail tail = read_tail(*client, path, tail_bytes);
  Version version = {std::move(client), path, tail.version};
  return std::make_unique<StoredObject>(std::move(version), std::move(cache), std::move(tail));
}

}  // namespace shardkeep::s3
