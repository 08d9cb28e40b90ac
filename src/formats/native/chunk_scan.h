#pragma once

#include <memory>
#include <vector>

#include "formats/native/packed_footer.h"
#include "formats/reader.h"
#include "storage/storage.h"

namespace shardkeep::native {

using Page = std::vector<StoredRange>;

/// The data files of a checkpoint and their lists of chunks, by the ids of the files. Thread-safe.
class DataFiles {
 public:
  virtual ~DataFiles() = default;

  virtual bool is_remote() const = 0;
  virtual Path path(std::uint64_t id) const = 0;
  virtual std::shared_ptr<const ReadableFile> file(std::uint64_t id) = 0;
  virtual std::shared_ptr<const PackedFooter> footer(std::uint64_t id) = 0;
  virtual std::shared_ptr<const Page> page(std::uint64_t id, const PackedFooter& contents,
                                           std::int64_t number) = 0;

  /// The footer's record of a piece, once it is known to agree with the index.
  virtual PackedFooter::Found locate(const Fetch& fetch, const PackedFooter& contents) const = 0;
};

/// Yields the chunks that `fetches` want, checked and expanded. The arguments must outlive it.
std::unique_ptr<Scan> scan_chunks(DataFiles& files, const std::vector<Fetch>& fetches);

}  // namespace shardkeep::native
