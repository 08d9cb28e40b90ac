#pragma once

// What differs between the formats that a conversion can write.

#include <memory>

#include "convert/companions.h"
#include "convert/convert.h"
#include "engine/pipeline/pipeline.h"
#include "formats/checkpoint_source.h"

namespace shardkeep {

struct ConvertJob {
  /// Makes the tensor `key` the next item of `boxes`, which then yields it in its new dtype.
  void add_tensor(CheckpointSource& boxes, const Key& key) const {
    const Entry& entry = source.entries.at(key);
    // A mean is made in the new dtype, so that it is rounded only once.
    boxes.add_tensor(entry, options.average.empty() ? edited.origin_of(entry).dtype : entry.dtype);
  }

  std::unique_ptr<WritableFile> create(const Path& path, std::int64_t expected_bytes,
                                       const Staging& staging) const {
    return storage.create(path, {expected_bytes, staging.parts});
  }

  int ranks() const { return options.ranks.value_or(options.communicator->size()); }

  Storage& storage;
  const Checkpoint& source;  ///< With its entries edited.
  const Edited& edited;
  const Companions& companions;
  const Path& destination;
  const ConvertOptions& options;
  const std::string& id;  ///< Random, and the same on all processes.
  std::vector<std::string>& notes;
  RunIndexes& indexes;
  const megatron::Family* family;  ///< That of the map, if there is one.
};

/// A file that has been finished.
struct Written {
  static auto fields(auto& self) {
    return std::tie(self.file, self.path, self.length, self.summary, self.writer);
  }

  std::size_t file = 0;  ///< Its position in Target::files.
  std::string path;
  std::int64_t length = 0;
  std::string summary = {};  ///< What the format's index needs to know of it.
  int writer = 0;
};

/// Making one plans the files, in the same way on every process, and touches no storage. Any
/// process may then `write`, on several threads; the first one makes the other calls, in this
/// order.
class Target {
 public:
  virtual ~Target() = default;

  virtual std::vector<OutputFile> files() const = 0;
  virtual bool shares_files() const { return false; }

  /// Refuses a destination that is taken. It changes nothing.
  virtual void check() = 0;
  virtual void prepare() = 0;

  virtual Written write(std::size_t file, const Staging& staging, Monitor& monitor) = 0;

  /// Writes the index, where no reader finds it yet. `written` is in the order of the files.
  virtual void stage(const std::vector<Written>& /*written*/) {}

  /// Makes the changes to the `companions` together with its own.
  virtual void publish(const FileChanges& companions) = 0;

  /// Removes what is left of the checkpoint that `publish` replaced.
  virtual void collect() {}

  /// After a failure: whether the new checkpoint may stand all the same.
  virtual bool may_have_published() const = 0;

  /// Removes all that was made and is not published. It does not throw.
  virtual void abandon() = 0;
};

// `job` must outlive the result.
std::unique_ptr<Target> shardkeep_target(const ConvertJob& job);
std::unique_ptr<Target> safetensors_target(const ConvertJob& job);
std::unique_ptr<Target> dcp_target(const ConvertJob& job);

/// Throws kStorage if the file system of `path`, which need not exist, is known to lack the room.
void check_room(Storage& storage, const Path& path, std::int64_t bytes);

[[noreturn]] void refuse_joined_name(const std::string& name);

inline void add_all(std::vector<std::string>& notes, const std::vector<std::string>& more) {
  notes.insert(notes.end(), more.begin(), more.end());
}

template <typename T>
std::string encode_summary(const T& item) {
  return std::string(text_of(wire::encode(item)));
}

template <typename T>
T decode_summary(const Written& written) {
  return wire::decode<T>(bytes_of(written.summary));
}

}  // namespace shardkeep
