#include "formats/pytorch/checked_file.h"

#include <algorithm>
#include <atomic>
#include <map>

#include "base/errors.h"
#include "codec/crc32.h"

namespace shardkeep::pytorch {

class CheckedFile final : public DerivedFile, public std::enable_shared_from_this<CheckedFile> {
 public:
  CheckedFile(SharedFile contents, std::string name, std::uint32_t crc, LateChecks* late)
      : DerivedFile(contents->size()),
        contents_(std::move(contents)),
        name_(std::move(name)),
        crc_(crc),
        late_(late) {}

  void check() const {
    const MutexLock lock(mutex_);
    if (!checked_) judge(crc_of_all());
  }

 private:
  /// With more gaps than this, it is cheaper to read them now than to keep track of them. One
  /// storage can hold all the parameters of a rank, which are then read in any order.
  std::int64_t max_ranges() const { return std::clamp<std::int64_t>(size() >> 18, 16, 4096); }

  struct CheckedRange {
    std::int64_t end = 0;
    std::uint32_t crc = 0;
  };

  void read_within(std::int64_t offset, std::span<std::byte> buffer) const override {
    contents_->read(offset, buffer);
    if (checked_) return;
    if (late_ == nullptr && std::ssize(buffer) < size()) return check();
    const CheckedRange range = {offset + std::ssize(buffer), zip_crc(buffer)};
    const MutexLock lock(mutex_);
    if (checked_) return;
    add(offset, range);
    if (std::ssize(read_) > max_ranges()) return judge(crc_of_all());
    const auto& [start, first] = *read_.begin();
    if (start == 0 && first.end == size()) return judge(first.crc);
    const MutexLock other_lock(late_->mutex_);
    late_->pending_.insert(shared_from_this());
  }

  /// A range that overlaps what has been read before is passed over.
  void add(std::int64_t start, CheckedRange range) const REQUIRES(mutex_) {
    auto next = read_.lower_bound(start);
    if (next != read_.end() && next->first < range.end) return;
    if (next != read_.begin() && std::prev(next)->second.end > start) return;
    if (next != read_.end() && next->first == range.end) {
      range = joined(range, next->second);
      next = read_.erase(next);
    }
    if (next != read_.begin() && std::prev(next)->second.end == start) {
      std::prev(next)->second = joined(std::prev(next)->second, range);
    } else {
      read_.emplace(start, range);
    }
  }

  static CheckedRange joined(const CheckedRange& first, const CheckedRange& second) {
    return {second.end, join_crcs(first.crc, second.crc, second.end - first.end)};
  }

  /// Reads what lies between the ranges.
  std::uint32_t crc_of_all() const REQUIRES(mutex_) {
    CheckedRange done;
    Bytes buffer;
    const auto read_up_to = [&](std::int64_t end) {
      for (; done.end < end; done.end += std::ssize(buffer)) {
        buffer.resize(std::min<std::int64_t>(end - done.end, 120 << 10));
        contents_->read(done.end, buffer);
        done.crc = zip_crc(buffer, done.crc);
      }
    };
    for (const auto& [start, range] : read_) {
      read_up_to(start);
      done = joined(done, range);
    }
    read_up_to(size());
    return done.crc;
  }

  void judge(std::uint32_t crc) const REQUIRES(mutex_) {
    if (crc != crc_)
      fail(ErrorCode::kCorrupt, "its member {} has the wrong CRC", abbreviate(quote(name_)));
    checked_ = true;
    read_.clear();
    if (late_ == nullptr) return;
    const MutexLock lock(late_->mutex_);
    late_->pending_.erase(shared_from_this());
  }

  const SharedFile contents_;
  const std::string name_;
  const std::uint32_t crc_;
  LateChecks* const late_;
  mutable std::atomic<bool> checked_ = false;
  mutable Mutex mutex_;  ///< It is held while checking.
  mutable std::map<std::int64_t, CheckedRange> read_ GUARDED_BY(mutex_);  ///< By where they start.
};

void LateChecks::finish() {
  const MutexLock lock(mutex_);
  const auto files = std::exchange(pending_, {});
  unlocked(mutex_, [&] {
    for (const auto& file : files) file->check();
  });
}

SharedFile with_crc(SharedFile contents, std::string name, std::uint32_t crc, LateChecks* late) {
  return std::make_shared<CheckedFile>(std::move(contents), std::move(name), crc, late);
}

}  // namespace shardkeep::pytorch
