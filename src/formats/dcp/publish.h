#pragma once

#include <string>
#include <vector>

#include "formats/dcp/metadata.h"
#include "formats/replacement.h"

namespace shardkeep::dcp {

/// Puts a new checkpoint in place. Its data files have names of their own, so they stand beside any
/// old ones until the metadata is moved into place. Call `prepare`, write them, `stage`, and
/// `publish`.
class Publisher {
 public:
  /// `id` is random.
  Publisher(Storage& storage, Path folder, int ranks, bool overwrite, std::string id);

  std::string data_name(std::size_t rank) const;

  /// Refuses a destination that is taken.
  void check() const;

  void prepare();
  void stage(const Metadata& metadata);

  /// `companions` change together with the weights, and a Hugging Face model in the folder goes.
  /// What fails once the new checkpoint stands is returned as a warning.
  std::vector<std::string> publish(const FileChanges& companions);

  bool may_have_published() const { return moved_ || replacement_.may_be_committed(); }

  /// Removes whatever is not published. It does not throw.
  void abandon();

 private:
  Path draft() const;

  Storage& storage_;
  const Path folder_;
  const int ranks_;
  const bool overwrite_;
  const std::string id_;
  Replacement replacement_;
  std::vector<Path> made_folders_;
  std::vector<std::string> old_files_;
  bool moved_ = false;  ///< Perhaps.
};

}  // namespace shardkeep::dcp
