#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "convert/convert.h"

namespace shardkeep {

/// The files that make a model's weights usable, such as its configuration and its tokenizer. They
/// lie beside the weights in a folder of any format.
class Companions {
 public:
  /// Finds those of the checkpoint at `source`.
  Companions(Storage& storage, const Path& source, const ConvertOptions& options);

  bool has(std::string_view name) const { return sources_.contains(name); }
  std::vector<OutputFile> files() const;

  /// The model's configuration, or nothing. A single file has none beside it, but may need it.
  Bytes config() const;

  /// In place of any that was found.
  void supply_config(Bytes text);

  /// Adds the file by which Megatron knows a folder of DCP for its own.
  void supply_megatrons_mark();

  /// Copies them into `folder`. One whose name is taken waits as a draft, which `id` names.
  void stage(const Path& folder, const std::string& id, Monitor& monitor);

  /// Once the weights stand. What fails is returned as a warning.
  std::vector<std::string> publish();

  /// Removes what `stage` made. It does not throw.
  void abandon();

 private:
  void copy(const std::string& name, const Path& to, Monitor& monitor);

  Storage& storage_;
  const std::optional<DType> dtype_;
  Path config_;
  std::map<std::string, Path, std::less<>> sources_;
  std::map<std::string, Bytes> supplied_;  ///< Each is among the sources too, with no path.
  std::vector<Path> made_;
  std::map<Path, Path> drafts_;  ///< To where they belong.
};

}  // namespace shardkeep
