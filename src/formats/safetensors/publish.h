#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "formats/replacement.h"
#include "formats/safetensors/header.h"

namespace shardkeep::safetensors {

/// Puts new files in place, so that no reader ever finds a mix of the old model and the new one,
/// nor anything stale at the end. One move commits where that is enough, and a Replacement
/// otherwise. Call `add_file` for each file and `prepare`, write
/// the drafts, and `publish`.
class Publisher {
 public:
  enum class Form : std::uint8_t {
    kFile,     ///< The destination is the one file. For the others it is a folder.
    kModel,    ///< One file, or shards with an index.
    kAdapter,  ///< One file, by PEFT's name.
    kRanks,    ///< A file for each rank, with no index.
  };

  /// `id` is random, and names the drafts.
  Publisher(Storage& storage, const Path& destination, Form form, bool overwrite, std::string id);

  /// The next file will hold tensors of these names, and of so many bytes together.
  void add_file(std::vector<std::string> tensors, std::int64_t bytes);

  std::string final_name(std::size_t file) const;

  /// Where to write it.
  Path draft(std::size_t file) const;

  /// Refuses a destination that is taken.
  void check() const;

  /// Makes the folder.
  void prepare();

  /// `companions` change together with the weights. What fails once the new model stands is
  /// returned as a warning.
  std::vector<std::string> publish(const FileChanges& companions);

  bool may_have_published() const { return moved_ || replacement_.may_be_committed(); }

  /// Removes whatever is not published. It does not throw.
  void abandon();

 private:
  void check_folder() const;
  bool one_move_replaces(const std::vector<std::string>& old) const;
  FileChanges changes_from(const std::vector<std::string>& old);
  Path write_index(const std::vector<std::string>& names);
  void place(std::size_t file, const std::string& name);
  void commit(const Path& draft, std::string_view name);
  void commit_index(const std::vector<std::string>& names);
  void replace(const std::vector<std::string>& old);
  void publish_shards(const std::vector<std::string>& old);
  void publish_ranks();
  void remove(const std::vector<std::string>& names, const std::vector<std::string>& except = {});

  Storage& storage_;
  const Path destination_;
  const Form form_;
  const bool overwrite_;
  const Path folder_;
  const std::string id_;
  Replacement replacement_;
  std::vector<std::vector<std::string>> tensors_by_file_;
  std::int64_t total_size_ = 0;
  bool moved_ = false;  ///< Perhaps.
  bool committed_ = false;
  std::vector<Path> leftovers_;  ///< What to remove, last first, if nothing gets published.
};

}  // namespace shardkeep::safetensors
