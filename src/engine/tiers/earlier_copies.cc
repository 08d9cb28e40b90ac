#include "engine/tiers/earlier_copies.h"

#include "base/errors.h"
#include "storage/files.h"

namespace shardkeep {

void EarlierCopies::add(Storage& storage, const native::StepFile& file, const Path& path) {
  if (!file.is_index)
    copies_[{file.length, file.tail_checksum}] = {path, storage.open(path)->stamp()};
}

bool EarlierCopies::share(Storage& storage, const native::StepFile& file, const Path& to) const {
  const auto found = copies_.find({file.length, file.tail_checksum});
  if (found == copies_.end()) return false;
  const Copy& copy = found->second;
  bool is_shared = false;
  const auto error = error_from([&] {
    const auto earlier = storage.open(copy.path);
    is_shared = earlier->size() == file.length && earlier->stamp() == copy.stamp &&
                storage.share(copy.path, to);
  });
  if (error) remove_quietly(storage, {to});
  return is_shared;
}

}  // namespace shardkeep
