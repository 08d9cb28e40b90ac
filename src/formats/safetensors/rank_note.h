#pragma once

// In an export with one file for each rank, each file says where its tensors belong, so that the
// folder can be read back whole.

#include <map>
#include <string>
#include <string_view>

#include "shardkeep/view.h"

namespace shardkeep::safetensors {

/// The note's name in a file's text metadata.
inline constexpr std::string_view kRankNoteName = "shardkeep.rank";

struct RankNote {
  struct Part {
    Dims global_shape;
    Dims offset;
  };

  bool cuts_tensors() const { return ranks > 1 && !parts.empty(); }

  std::string id;  ///< The same in all the files of one export.
  std::int64_t rank = 0;
  std::int64_t ranks = 0;
  std::map<std::string, Part> parts = {};  ///< Any other tensor is whole in every file.
};

std::string encode_rank_note(const RankNote& note);
RankNote decode_rank_note(std::string_view text);

}  // namespace shardkeep::safetensors
