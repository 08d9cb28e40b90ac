#include "storage/paths.h"

#include <cstdlib>

#include "base/errors.h"

namespace shardkeep {

Path resolve_path(const Path& given) {
  const std::string& text = given.native();
  const std::size_t slash = text.find('/');
  const std::string first = text.substr(0, slash);
  // One slash is enough, since Python's pathlib turns "s3://bucket" into "s3:/bucket".
  if (slash != std::string::npos && first.ends_with(':')) {
    fail(ErrorCode::kUnsupported,
         "{} is a URL, and the scheme {} is not supported; give a path of a file system",
         quote(text), quote(first.substr(0, first.size() - 1)));
  }
  if (!first.starts_with('~')) return given;
  const char* home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe)
  if (first != "~" || home == nullptr || *home == '\0') {
    fail(ErrorCode::kInvalidArgument, "cannot expand {} in {}: {}; give the full path",
         quote(first), quote(text),
         first == "~" ? "HOME is not set" : "only '~' stands for a home folder");
  }
  return home + text.substr(1);
}

}  // namespace shardkeep
