#include "support/checks.h"

#include <fstream>

#include "storage/files.h"

namespace shardkeep::test {

testing::AssertionResult is_error(const std::optional<Error>& error, ErrorCode code,
                                  const std::vector<std::string>& words) {
  if (!error) return testing::AssertionFailure() << "nothing was thrown";
  const std::string message = error->what();
  if (error->code() != code) {
    return testing::AssertionFailure()
           << "code " << static_cast<int>(error->code()) << ": " << message;
  }
  for (const std::string& word : words) {
    if (message.find(word) == std::string::npos) {
      return testing::AssertionFailure() << "\"" << word << "\" is not in: " << message;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult fails(const std::function<void()>& work, ErrorCode code,
                               const std::vector<std::string>& words) {
  return is_error(error_from(work), code, words);
}

TempFolder::TempFolder()
    : path_(std::filesystem::temp_directory_path() / ("shardkeep-test-" + random_id())) {
  std::filesystem::create_directory(path_);
}

TempFolder::~TempFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::vector<Path> files_in(const Path& folder, const std::string& prefix) {
  std::vector<Path> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.path().filename().string().starts_with(prefix)) files.push_back(entry.path());
  }
  std::sort(files.begin(), files.end());
  return files;
}

std::string contents_of(const Path& file) {
  std::string contents(std::filesystem::file_size(file), '\0');
  std::ifstream(file, std::ios::binary).read(contents.data(), std::ssize(contents));
  return contents;
}

// Without truncating first, which makes ext4 flush the file when it is closed.
void overwrite(const Path& file, const std::string& contents) {
  std::ofstream(file, std::ios::app).close();
  std::fstream(file, std::ios::binary | std::ios::in | std::ios::out) << contents;
  std::filesystem::resize_file(file, contents.size());
}

}  // namespace shardkeep::test
