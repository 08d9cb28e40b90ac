#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/safetensors/header.h"

namespace shardkeep::safetensors {

/// Puts new files in place, so that a reader finds the whole old model or the whole new one at
/// every moment, and nothing stale at the end. Call `add_file` for each file and `prepare`, write
/// the drafts, and `publish`.
class Publisher {
 public:
  enum class Form : std::uint8_t {
    kFile,     ///< The destination is the one file. For the others it is a folder.
    kModel,    ///< One file, or shards with an index.
    kAdapter,  ///< One file, by PEFT's name.
    /// A file for each rank. No index commits them, so while they take their names one after
    /// another, a reader can find some missing or old. Ours then refuses them.
    kRanks,
  };

  /// `id` is random, and names the drafts.
  Publisher(Storage& storage, const Path& destination, Form form, bool overwrite, std::string id);

  /// The next file will hold tensors of these names, and of so many bytes together.
  void add_file(std::vector<std::string> tensors, std::int64_t bytes);

  std::string final_name(std::size_t file) const;

  /// Where to write and sync it.
  Path draft(std::size_t file) const;

  /// Refuses a destination that is taken.
  void check() const;

  /// Makes the folder.
  void prepare();

  /// What fails once the new model stands is returned as a warning.
  std::vector<std::string> publish();

  bool may_have_published() const { return renamed_; }

  /// Removes whatever is not published. It does not throw.
  void abandon();

 private:
  void check_folder() const;
  std::vector<std::string> old_files() const;
  void commit(const Path& draft, std::string_view name);
  void commit_index(const std::vector<std::string>& names);
  void replace(const std::vector<std::string>& old);
  void publish_shards(const std::vector<std::string>& old);
  void publish_ranks(const std::vector<std::string>& old);
  void remove(const std::vector<std::string>& names, const std::vector<std::string>& except = {});

  Storage& storage_;
  const Path destination_;
  const Form form_;
  const bool overwrite_;
  const Path folder_;
  const std::string id_;
  std::vector<std::vector<std::string>> tensors_by_file_;
  std::int64_t total_size_ = 0;
  bool renamed_ = false;
  bool committed_ = false;
  std::vector<Path> made_folders_;
  std::vector<Path> leftovers_;  ///< What to remove, last first, if nothing gets published.
};

}  // namespace shardkeep::safetensors
