#pragma once

#include <cstdint>
#include <memory>

#include "storage/posix/file_system.h"

namespace shardkeep {

enum class WriteMode : std::uint8_t {
  /// Aligned appends bypass the page cache, where the file system has a device behind it and
  /// allows that. All others are as in kWriteBehind.
  kDirect,
  /// Through the page cache, flushing a fixed distance behind the end of the file.
  kWriteBehind,
};

std::shared_ptr<FileSystem> posix_storage(WriteMode mode = WriteMode::kDirect);

}  // namespace shardkeep
