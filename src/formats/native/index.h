#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "codec/checksum.h"
#include "plan/record.h"
#include "shardkeep/value.h"

namespace shardkeep::native {

/// A row of the file table.
struct DataFile {
  static auto fields(auto& self) {
    return std::tie(self.id, self.name, self.length, self.footer_length, self.footer_checksum);
  }

  std::string name_in(std::string_view save_id) const;

  std::uint64_t id = 0;
  std::string name;  ///< Empty if it is the usual one.
  std::int64_t length = 0;
  std::int64_t footer_length = 0;
  std::uint64_t footer_checksum = 0;
};

using FileTable = std::map<std::uint64_t, DataFile>;

/// Throws kCorrupt if two have the same id.
FileTable table_of(std::vector<DataFile> files);

/// One part of the index.
struct Index {
  std::vector<Record> records;
  std::vector<DataFile> files;
};

Bytes encode_index(const std::vector<Record>& records, const std::vector<DataFile>& files);

/// Checks all that can be checked within one part, such as that pieces tile their zone.
Index decode_index(ByteSpan bytes);

}  // namespace shardkeep::native
