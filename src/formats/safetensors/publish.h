#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/safetensors/header.h"

namespace shardkeep::safetensors {

/// Puts new files in place, so that a reader finds the whole old model or the whole new one at
/// every moment, and nothing stale at the end. Whatever is not published, it removes again.
class Publisher {
 public:
  enum class Target : std::uint8_t { kFile, kFolder };

  /// Refuses a destination that is taken, and makes the folder.
  Publisher(Storage& storage, const Path& destination, Target target, bool overwrite);
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;
  ~Publisher();

  /// Where to write and sync the next file, which will hold the tensors of `header`.
  Path add_file(const Header& header);

  /// What fails once the new model stands is returned as a warning.
  std::vector<std::string> publish();

 private:
  void check_folder() const;
  std::vector<std::string> old_files() const;
  std::string draft_name(std::size_t file) const;
  void commit(const std::string& draft, std::string_view name);
  void commit_index(const std::vector<std::string>& names);
  void replace(const std::vector<std::string>& old);
  void publish_shards(const std::vector<std::string>& old);
  void remove(const std::vector<std::string>& names, const std::vector<std::string>& except = {});

  Storage& storage_;
  const Target target_;
  const bool overwrite_;
  const Path folder_;
  const std::string single_name_;
  const std::string id_;
  std::vector<std::vector<std::string>> tensors_by_file_;
  std::int64_t total_size_ = 0;
  bool committed_ = false;
  std::vector<Path> made_folders_;
  std::vector<Path> leftovers_;  ///< What to remove, in this order, if nothing gets published.
};

}  // namespace shardkeep::safetensors
