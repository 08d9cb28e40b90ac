#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/errors.h"
#include "shardkeep/shardkeep.h"
#include "storage/storage.h"

namespace shardkeep::test {

/// Whether `error` has `code`, and each of `words` in its message.
testing::AssertionResult is_error(const std::optional<Error>& error, ErrorCode code,
                                  const std::vector<std::string>& words);

testing::AssertionResult fails(const std::function<void()>& work, ErrorCode code,
                               const std::vector<std::string>& words);

/// A new, empty folder, removed at the end.
class TempFolder {
 public:
  TempFolder();
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder();

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }

 private:
  Path path_;
};

/// The files in `folder` whose names start with `prefix`, sorted.
std::vector<Path> files_in(const Path& folder, const std::string& prefix = "");

std::string contents_of(const Path& file);
void overwrite(const Path& file, const std::string& contents);

}  // namespace shardkeep::test
