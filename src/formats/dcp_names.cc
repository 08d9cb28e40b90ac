#include "formats/dcp_names.h"

#include <fnmatch.h>

#include <string>

namespace shardkeep::dcp {

bool is_rank_metadata_name(std::string_view name) {
  return ::fnmatch("__[0-9]*.metadata", std::string(name).c_str(), 0) == 0;
}

}  // namespace shardkeep::dcp
