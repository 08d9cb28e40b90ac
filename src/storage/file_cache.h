#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>

#include "base/mutex.h"

namespace shardkeep {

/// How many files a reader keeps open, well under the usual limit on descriptors.
inline constexpr std::int64_t kMaxOpenFiles = 64;

/// Keeps something for each of the files, or parts of files, that were used last, up to a total
/// cost. Thread-safe.
template <typename T, typename Id = std::uint64_t>
class FileCache {
 public:
  explicit FileCache(std::int64_t budget) : budget_(budget) {}

  /// The kept item, or else that of `load()`, which runs without the lock.
  template <typename Load>
  std::shared_ptr<const T> get(const Id& file, std::int64_t cost, const Load& load) {
    return get_weighed(file, load, [cost](const T& /*item*/) { return cost; });
  }

  /// As `get`, for an item whose cost is known only once it has been loaded.
  template <typename Load, typename Weigh>
  std::shared_ptr<const T> get_weighed(const Id& file, const Load& load, const Weigh& weigh) {
    const MutexLock lock(mutex_);
    if (const auto found = places_.find(file); found != places_.end()) {
      recent_.splice(recent_.begin(), recent_, found->second);
      return found->second->item;
    }
    std::shared_ptr<const T> item;
    unlocked(mutex_, [&] { item = load(); });
    if (places_.contains(file)) return item;
    const std::int64_t cost = weigh(*item);
    recent_.push_front({file, cost, item});
    places_[file] = recent_.begin();
    for (total_ += cost; total_ > budget_ && recent_.size() > 1; recent_.pop_back()) {
      total_ -= recent_.back().cost;
      places_.erase(recent_.back().file);
    }
    return item;
  }

  bool contains(const Id& file) {
    const MutexLock lock(mutex_);
    return places_.contains(file);
  }

  void clear() {
    const MutexLock lock(mutex_);
    places_.clear();
    recent_.clear();
    total_ = 0;
  }

 private:
  struct Kept {
    Id file;
    std::int64_t cost;
    std::shared_ptr<const T> item;
  };

  const std::int64_t budget_;
  Mutex mutex_;
  std::int64_t total_ GUARDED_BY(mutex_) = 0;
  std::list<Kept> recent_ GUARDED_BY(mutex_);
  std::map<Id, typename std::list<Kept>::iterator> places_ GUARDED_BY(mutex_);
};

}  // namespace shardkeep
