#pragma once

// Which files of a folder, besides the weights, are a model's own. A training folder also has logs,
// scripts and credentials, so only what a model is known to use counts.

#include <string>
#include <vector>

#include "storage/storage.h"

namespace shardkeep {

/// Their names, relative to `folder`. None unless it has a configuration or a tokenizer.
std::vector<std::string> find_model_files(Storage& storage, const Path& folder);

/// Whether one of those is a licence, a model card or code, which no loader takes up unasked.
bool is_document_or_code(const std::string& name);

}  // namespace shardkeep
