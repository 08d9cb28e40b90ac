#include "storage/paths.h"

#include <strings.h>

#include <cctype>
#include <cstdlib>

#include "base/errors.h"

namespace shardkeep {
namespace {

constexpr std::string_view kS3Prefix = "s3://";

Path without_last_slash(const Path& path) {
  return path.has_filename() ? path : path.parent_path();
}

/// Of KEY:SECRET@BUCKET, which no message may repeat. A secret may have slashes.
bool has_credentials(const std::string& rest) {
  return rest.find(':') < rest.find('/') && rest.find('@') != std::string::npos;
}

/// `rest` is what follows the scheme and its slashes.
Path resolve_url(const std::string& text, const std::string& rest) {
  const std::string bucket = rest.substr(0, rest.find('/'));
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_';
  };
  if (has_credentials(rest)) {
    fail(ErrorCode::kInvalidArgument,
         "an s3:// URL takes no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
  }
  if (bucket.find_first_not_of('.') == std::string::npos ||
      !std::ranges::all_of(bucket, is_allowed)) {
    fail(ErrorCode::kInvalidArgument, "{} names no bucket; write s3://BUCKET/FOLDER", quote(text));
  }
  const Path key = without_last_slash(Path("." + rest.substr(bucket.size())).lexically_normal());
  if (*key.begin() == "..") fail(ErrorCode::kInvalidArgument, "{} leaves its bucket", quote(text));
  const Path root = std::string(kS3Prefix) + bucket;
  return key == "." ? root : root / key;
}

}  // namespace

Path resolve_path(const Path& given) {
  const std::string& text = given.native();
  const std::size_t slash = text.find('/');
  const std::string first = text.substr(0, slash);
  // One slash is enough, since Python's pathlib turns "s3://bucket" into "s3:/bucket".
  if (slash != std::string::npos && first.ends_with(':')) {
    const std::size_t slashes = text.compare(slash, 2, "//") == 0 ? 2 : 1;
    if (::strcasecmp(first.c_str(), "s3:") == 0)
      return resolve_url(text, text.substr(slash + slashes));
    fail(ErrorCode::kUnsupported,
         "{} is a URL, and the scheme {} is not supported; give a path of a file system, or an "
         "s3:// URL",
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

bool is_url(const Path& path) { return path.native().starts_with(kS3Prefix); }

Path absolute_path(const Path& path) {
  return is_url(path) ? path : std::filesystem::absolute(path);
}

Path normal_path(const Path& path) {
  std::string normal = without_last_slash(path.lexically_normal());
  if (!normal.starts_with("s3:/")) return normal;
  normal.insert(normal.find('/'), "/");
  const std::size_t start = kS3Prefix.size();
  if (has_credentials(normal.substr(start)))
    normal.replace(start, normal.rfind('@') - start, "...");
  return normal;
}

bool is_same_file(const Path& a, const Path& b) {
  if (is_url(a) || is_url(b)) return is_url(a) && is_url(b) && normal_path(a) == normal_path(b);
  std::error_code ignored;
  return std::filesystem::equivalent(a, b, ignored);
}

Path Storage::resolve(const Path& given) { return absolute_path(resolve_path(given)); }

}  // namespace shardkeep
