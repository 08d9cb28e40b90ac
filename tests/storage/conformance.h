#pragma once

// What every Storage must do. A test file instantiates the suite with its own.

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>

#include "storage/storage.h"

namespace shardkeep::test {

/// A storage, and a folder of it that is empty or does not exist.
struct Place {
  std::shared_ptr<Storage> storage;
  Path folder;
  std::shared_ptr<void> owner = {};  ///< Of anything that has to last as long.
};

class StorageConformance : public testing::TestWithParam<std::function<Place()>> {
 protected:
  void SetUp() override { storage_.make_folders(folder_); }

  void write(const Path& name, std::string_view text);
  std::string read(const Path& name);

  /// Stages `text` for the file "head". The result lasts until the next call with that `draft`.
  Proposal stage(const std::string& draft, std::string_view text, const Committed* seen = nullptr);

  /// What has been committed there, without its seal.
  std::string head();

  const Place place_ = GetParam()();
  Storage& storage_ = *place_.storage;
  const Path folder_ = place_.folder / "folder";

 private:
  std::map<std::string, std::vector<std::byte>> staged_;
};

}  // namespace shardkeep::test
