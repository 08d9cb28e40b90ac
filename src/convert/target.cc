#include "convert/target.h"

#include "convert/sizes.h"
#include "storage/files.h"

namespace shardkeep {

void check_room(Storage& storage, const Path& path, std::int64_t bytes) {
  if (storage.profile(path).is_remote) return;
  Path existing = path;
  while (!storage.status(existing) && existing != parent_of(existing))
    existing = parent_of(existing);
  const std::int64_t free = storage.free_bytes(existing).value_or(bytes);
  if (free >= bytes) return;
  fail(ErrorCode::kStorage, "there is no room for {}: it needs {}, and its file system has {} free",
       quote(path), format_size(bytes), format_size(free));
}

void refuse_joined_name(const std::string& name) {
  fail(ErrorCode::kUnsupported, "two keys become the one name {} when joined by dots", quote(name));
}

}  // namespace shardkeep
