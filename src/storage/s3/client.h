#pragma once

// Single requests to S3. aws-c-s3 finds and refreshes the credentials, signs, keeps connections,
// and retries with back-off after throttling, a broken connection or an error inside a 200.

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shardkeep/error.h"
#include "storage/s3/settings.h"
#include "storage/storage.h"

namespace shardkeep::s3 {

inline constexpr StorageProfile kProfile = {
    .is_remote = true, .requests_in_flight = 32, .request_bytes = 8 << 20, .most_parts = 10'000};

std::string bucket_of(const Path& url);
std::string key_of(const Path& url);

/// "/BUCKET/KEY", encoded, as the source of a copy.
std::string copy_source(const Path& url);

using Fields = std::vector<std::pair<std::string, std::string>>;

struct Operation {
  const char* name;  ///< In S3's API.
  const char* method;
  const char* action;      ///< As in "cannot `action` PATH".
  const char* permission;  ///< That a policy has to grant.
  bool is_on_bucket = false;
};

inline constexpr Operation kGet = {"GetObject", "GET", "read", "s3:GetObject and s3:ListBucket"};
inline constexpr Operation kHead = {"HeadObject", "HEAD", "examine", kGet.permission};
inline constexpr Operation kList = {"ListObjectsV2", "GET", "list", "s3:ListBucket", true};
inline constexpr Operation kPut = {"PutObject", "PUT", "write", "s3:PutObject"};
inline constexpr Operation kDelete = {"DeleteObject", "DELETE", "remove", "s3:DeleteObject"};
inline constexpr Operation kCopy = {"CopyObject", "PUT", "copy to",
                                    "s3:GetObject and s3:PutObject"};
inline constexpr Operation kBeginUpload = {"CreateMultipartUpload", "POST", "write",
                                           kPut.permission};
inline constexpr Operation kPutPart = {"UploadPart", "PUT", "write", kPut.permission};
inline constexpr Operation kCopyPart = {"UploadPartCopy", "PUT", "copy to", kCopy.permission};
inline constexpr Operation kEndUpload = {"CompleteMultipartUpload", "POST", "write",
                                         kPut.permission};
inline constexpr Operation kAbortUpload = {"AbortMultipartUpload", "DELETE", "abort the upload of",
                                           "s3:AbortMultipartUpload"};
inline constexpr Operation kListUploads = {"ListMultipartUploads", "GET", "list the uploads in",
                                           "s3:ListBucketMultipartUploads", true};

/// Its spans must outlive the Call.
struct Request {
  Operation operation;
  Path path;
  Fields query = {};
  Fields headers = {};
  ByteSpan body = {};
  std::span<std::byte> destination = {};  ///< For the body of a ranged read, without a copy.
};

struct Response {
  bool is_ok() const { return !error; }

  /// Whether the object or the upload does not exist. A missing bucket is another matter.
  bool is_absent() const;

  /// Throws `error`, if there is one.
  const Response& ok() const;

  /// Empty if there is none. `name` is in lower case.
  std::string header(const std::string& name) const;

  int status = 0;  ///< Of HTTP, or 0 if there was no answer.
  std::map<std::string, std::string> headers = {};
  std::string body = {};
  std::int64_t received = 0;  ///< Into the destination.
  std::optional<Error> error = {};
};

/// Thread-safe. It has threads of its own, so a forked child must neither use nor destroy it.
class Client {
 public:
  explicit Client(Settings settings);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  Response send(Request request);

 private:
  friend class Call;
  struct Shared;

  const std::unique_ptr<Shared> shared_;
};

/// A request in flight. One thread at a time.
class Call {
 public:
  /// `client` must outlive it.
  Call(Client& client, Request request);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Cancels the request, and waits until it has let go of its spans.
  ~Call();

  /// It may be called again. What has failed is in the result.
  const Response& wait();

 private:
  class Attempt;

  Client::Shared& client_;
  const Request request_;
  std::unique_ptr<Attempt> attempt_;
  Response response_;
};

}  // namespace shardkeep::s3
