#pragma once

#include <map>
#include <string>
#include <vector>

#include "convert/convert.h"
#include "formats/replacement.h"
#include "storage/derived_files.h"

namespace shardkeep {

/// The files that make a model's weights usable, such as its configuration and its tokenizer. They
/// lie beside the weights in a folder of any format.
class Companions {
 public:
  /// Finds those of the checkpoint at `source`.
  Companions(Storage& storage, const Path& source, const ConvertOptions& options);

  bool has(std::string_view name) const { return files_.contains(name); }
  std::vector<OutputFile> files() const;

  /// The model's configuration, or nothing. A single file has none beside it, but may need it.
  const Bytes& config() const { return config_; }

  /// The first bytes of one of them, or none if there is no such file.
  Bytes start_of(std::string_view name, std::int64_t max_bytes) const;

  /// In place of any configuration that was found.
  void set_config(Bytes text);

  /// Takes the configuration that is in `folder`, if there is none to replace it with.
  void inherit_config(const Path& folder);

  /// Adds the file by which Megatron knows a folder of DCP for its own.
  void supply_megatrons_mark();

  /// Copies them into `folder`. Beside an older model, or where a name is taken, they wait as
  /// drafts that `id` names, and the result says what must change together with the weights.
  FileChanges stage(const Path& folder, const std::string& id, Monitor& monitor);

  /// Removes what `stage` made. It does not throw.
  void abandon();

 private:
  /// A file to copy or, if it has no path, to write.
  struct File {
    Path path;
    Bytes text = {};
  };

  void add_found(const Path& folder, bool is_for_training);
  void add_given_config(const Path& name, Bytes text);
  std::vector<std::string> outdated_in(const Path& folder) const;
  SharedFile open(const File& file) const;
  bool is_there_already(const File& file, const Path& path, Monitor& monitor) const;
  void copy(const File& file, const Path& to, const NewFile& options, Monitor& monitor);

  Storage& storage_;
  const bool has_folder_;
  bool source_is_whole_model_ = false;  ///< Whether it has a configuration of its own.
  Bytes config_;
  std::map<std::string, File, std::less<>> files_;
  std::vector<Path> made_;
};

}  // namespace shardkeep
