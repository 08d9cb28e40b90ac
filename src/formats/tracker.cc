#include "formats/tracker.h"

#include "storage/files.h"

namespace shardkeep {

std::optional<std::string> read_tracker(Storage& storage, const Path& file) {
  const auto status = storage.status(file);
  if (!status || status->is_folder) return {};
  std::string word(text_of(read_file(storage, file, 4096)));
  if (word.starts_with("\xef\xbb\xbf")) word.erase(0, 3);
  constexpr const char* kSpaces = " \t\r\n";
  word.erase(word.find_last_not_of(kSpaces) + 1);
  return word.erase(0, word.find_first_not_of(kSpaces));
}

}  // namespace shardkeep
