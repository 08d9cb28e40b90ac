#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <utility>

#include "storage/posix/file.h"

namespace shardkeep {

template <typename Call>
auto retry_interrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

/// Owns an open file.
class Descriptor {
 public:
  Descriptor(const Path& path, int flags, std::string_view action)
      : number_(retry_interrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, 0666); })) {
    if (number_ < 0) fail_with_errno(action, path);
  }
  Descriptor(int other, const Path& path) : number_(::fcntl(other, F_DUPFD_CLOEXEC, 0)) {
    if (number_ < 0) fail_with_errno("open", path);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  int get() const { return number_; }

  /// Linux frees the descriptor even when interrupted, so there is no retry.
  bool close() { return number_ < 0 || ::close(std::exchange(number_, -1)) == 0 || errno == EINTR; }

 private:
  int number_;
};

}  // namespace shardkeep
