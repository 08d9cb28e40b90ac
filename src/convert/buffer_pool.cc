#include "convert/buffer_pool.h"

#include "base/errors.h"

namespace shardkeep {

void BufferPool::use(const std::function<void(std::span<std::byte>)>& work) {
  Buffer buffer = take();
  const auto error = error_from([&] {
    if (!buffer) buffer = std::make_unique_for_overwrite<std::byte[]>(bytes_);
    work({buffer.get(), static_cast<std::size_t>(bytes_)});
  });
  const MutexLock lock(mutex_);
  free_.push_back(std::move(buffer));
  returned_.notify_one();
  if (error) throw Error(*error);
}

BufferPool::Buffer BufferPool::take() {
  const MutexLock lock(mutex_);
  while (free_.empty()) returned_.wait(mutex_);
  Buffer buffer = std::move(free_.back());
  free_.pop_back();
  return buffer;
}

}  // namespace shardkeep
