#include "shardkeep/listing.h"

#include "formats/checkpoint.h"
#include "storage/by_scheme.h"
#include "storage/paths.h"

namespace shardkeep {

std::vector<EntryInfo> list(const std::filesystem::path& path) {
  const auto storage = storage_by_scheme();
  const Checkpoint checkpoint = open_checkpoint(*storage, resolve_path(path));
  std::vector<EntryInfo> infos;
  for (const Entry* entry : sorted_by_name(checkpoint.entries)) {
    infos.push_back({entry->key, entry->kind, entry->dtype, entry->shape, count_pieces(entry->runs),
                     entry->tied_to});
  }
  return infos;
}

}  // namespace shardkeep
