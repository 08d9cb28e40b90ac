#pragma once

// The model in another format that a native checkpoint replaces. Other libraries do not know our
// manifest, and would go on loading it.

#include <string>
#include <vector>

#include "storage/storage.h"

namespace shardkeep {

/// Whether a file of this name shows that its folder has a finished model in another format.
bool marks_whole_model(const std::string& name);

/// Whether DCP itself writes a file of this name.
bool is_dcp_file(const std::string& name);

bool holds_dcp(Storage& storage, const Path& folder);

/// Those of `names`, which are in `folder`, that make up a DCP, safetensors or torch.save model.
/// The files that readers begin with come first. Configurations, tokenizers and the side files of
/// trainers are not among them.
std::vector<std::string> find_superseded(Storage& storage, const Path& folder,
                                         const std::vector<std::string>& names);

/// For a folder that has no other checkpoint. Throws kAlreadyExists if it opens as its one file of
/// weights, whose name does not say whether that is a model to replace or the user's own data.
void refuse_unnamed_model(Storage& storage, const Path& folder,
                          const std::vector<std::string>& names);

}  // namespace shardkeep
