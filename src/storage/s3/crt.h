#pragma once

// Small aids for calling the C libraries of the AWS Common Runtime.

#include <aws/common/byte_buf.h>
#include <aws/common/string.h>
#include <aws/io/channel.h>
#include <aws/s3/s3.h>

#include <memory>
#include <string>
#include <string_view>

#include "base/errors.h"

namespace shardkeep::s3 {

/// The first call sets the libraries up. They are never shut down, since a thread that is stuck in
/// a request may outlive `main`.
inline aws_allocator* allocator() {
  static aws_allocator* const kept = [] {
    // With the default of 16 KiB, system calls take more CPU than the bytes do.
    g_aws_channel_max_fragment_size = 256 << 10;
    aws_s3_library_init(aws_default_allocator());
    return aws_default_allocator();
  }();
  return kept;
}

template <auto Release>
struct Releaser {
  void operator()(auto* object) const { Release(object); }
};

template <typename T, auto Release>
using Owned = std::unique_ptr<T, Releaser<Release>>;

[[noreturn]] inline void fail_to(std::string_view action) {
  fail(ErrorCode::kStorage, "cannot {}: {}", action, aws_error_str(aws_last_error()));
}

/// `object`, which a library returns as null if it fails.
template <typename T>
T* checked(T* object, std::string_view action) {
  if (object == nullptr) fail_to(action);
  return object;
}

inline aws_byte_cursor cursor_of(std::string_view text) {
  return aws_byte_cursor_from_array(text.data(), text.size());
}

inline std::string_view view_of(aws_byte_cursor cursor) {
  return {reinterpret_cast<const char*>(cursor.ptr), cursor.len};
}

/// What `append(buffer)` adds to an empty buffer that can grow.
template <typename Append>
std::string appended_by(const Append& append, std::string_view action) {
  aws_byte_buf buffer;
  aws_byte_buf_init(&buffer, allocator(), 64);
  const Owned<aws_byte_buf, aws_byte_buf_clean_up> cleanup(&buffer);
  if (append(&buffer) != AWS_OP_SUCCESS) fail_to(action);
  return std::string(view_of(aws_byte_cursor_from_buf(&buffer)));
}

}  // namespace shardkeep::s3
