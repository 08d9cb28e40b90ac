#pragma once

#include <map>
#include <memory>
#include <string>

#include "formats/pytorch/pickle.h"
#include "formats/pytorch/tensors.h"
#include "formats/pytorch/zip.h"
#include "formats/stored_array.h"
#include "storage/file_cache.h"

namespace shardkeep::pytorch {

/// Whether the first 32 bytes of a file are those of a zip archive, or of the legacy format that
/// torch.save wrote before version 1.6.
bool starts_as_archive(std::string_view start);

/// What torch.save writes, as a zip archive or in the legacy format: a pickle, and the storages
/// that its tensors refer to. Thread-safe.
class Archive {
 public:
  /// Reads no storage. Throws kCorrupt or kUnsupported.
  explicit Archive(SharedFile file);

  const Pickle& pickle() const { return *pickle_; }
  bool has_checksums() const { return has_checksums_; }

  /// Throws kCorrupt if the tensor does not lie in a storage.
  StoredArray locate(const TensorRecord& tensor, LateChecks* late = nullptr) const;

  /// The same, with no CRC, which would take reading the whole storage. It is for comparing
  /// samples.
  StoredArray locate_unchecked(const TensorRecord& tensor) const;

  /// Frees the pickle. Only records that `outliving_pickle` returned stay valid.
  void drop_pickle() { pickle_.reset(); }
  TensorRecord outliving_pickle(TensorRecord tensor) const;

  /// About how many bytes it takes.
  std::int64_t memory() const;

 private:
  using Storages = std::map<std::string, ZipMember, std::less<>>;

  const Storages::value_type& storage_of(const TensorRecord& tensor) const;
  SharedFile open_storage(const ZipMember& member, LateChecks* late) const;
  void open_zip();
  void open_legacy();

  const SharedFile file_;
  bool is_zip_ = false;
  bool has_checksums_ = false;
  std::unique_ptr<Pickle> pickle_;
  Storages storages_;  ///< If legacy, they have no header.

  /// A storage stays checked, or expanded, while it is in here.
  mutable FileCache<ReadableFile, std::int64_t> open_{1 << 12};
};

}  // namespace shardkeep::pytorch
