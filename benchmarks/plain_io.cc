#include "plain_io.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace shardkeep::bench {
namespace {

constexpr std::size_t kCallBytes = 16 << 20;

template <typename Result>
Result checked(Result result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "plain I/O");
  return result;
}

}  // namespace

void plain_write(const std::filesystem::path& file, std::span<const std::byte> bytes, bool direct) {
  const int out =
      checked(::open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | (direct ? O_DIRECT : 0), 0666));
  while (!bytes.empty()) {
    bytes = bytes.subspan(checked(::write(out, bytes.data(), std::min(bytes.size(), kCallBytes))));
  }
  checked(::fsync(out));
  checked(::close(out));
}

void plain_read(const std::filesystem::path& file, std::span<std::byte> bytes, bool direct) {
  const int in = checked(::open(file.c_str(), O_RDONLY | (direct ? O_DIRECT : 0)));
  while (!bytes.empty()) {
    const ssize_t got = checked(::read(in, bytes.data(), std::min(bytes.size(), kCallBytes)));
    if (got == 0) throw std::runtime_error("plain I/O: the file is cut short");
    bytes = bytes.subspan(got);
  }
  checked(::close(in));
}

bool allows_direct_io(const std::filesystem::path& folder) {
  const int probe = ::open(folder.c_str(), O_WRONLY | O_TMPFILE | O_DIRECT, 0600);
  return probe >= 0 && ::close(probe) == 0;
}

void evict(const std::filesystem::path& folder) {
  for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
    const int in = checked(::open(entry.path().c_str(), O_RDONLY));
    ::posix_fadvise(in, 0, 0, POSIX_FADV_DONTNEED);
    checked(::close(in));
  }
}

}  // namespace shardkeep::bench
