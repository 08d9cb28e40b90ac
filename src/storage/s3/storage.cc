#include "storage/s3/storage.h"

#include <aws/common/date_time.h>
#include <unistd.h>

#include <atomic>

#include "base/errors.h"
#include "base/mutex.h"
#include "storage/files.h"
#include "storage/s3/commit.h"
#include "storage/s3/crt.h"
#include "storage/s3/lock.h"
#include "storage/s3/object.h"
#include "storage/s3/upload.h"
#include "storage/s3/xml.h"

namespace shardkeep::s3 {
namespace {

/// What the keys in `folder` start with.
std::string prefix_of(const Path& folder) {
  const std::string key = key_of(folder);
  return key.empty() ? key : key + "/";
}

Request listing_of(const Path& folder, Fields more) {
  more.insert(more.end(), {{"list-type", "2"}, {"prefix", prefix_of(folder)}});
  return {kList, folder, std::move(more)};
}

/// An empty answer must not pass for an empty folder, or a run would start afresh.
Xml page_in(const Response& response, const Path& folder) {
  Xml page(response.ok().body);
  if (page.name() != "ListBucketResult")
    fail(ErrorCode::kStorage, "cannot list {}: the reply is not one of S3", quote(folder));
  return page;
}

FileStatus status_in(const Response& head) {
  FileStatus status = {.size = std::strtoll(head.header("content-length").c_str(), nullptr, 10)};
  const std::string text = head.header("last-modified");
  const aws_byte_cursor cursor = cursor_of(text);
  aws_date_time time;
  if (aws_date_time_init_from_str_cursor(&time, &cursor, AWS_DATE_FORMAT_RFC822) == AWS_OP_SUCCESS)
    status.changed = status.modified = std::chrono::system_clock::from_time_t(time.timestamp);
  return status;
}

class S3Storage final : public Storage {
 public:
  explicit S3Storage(Settings settings)
      : client_(std::make_shared<Client>(std::move(settings))), committer_(*client_) {}

  StorageProfile profile(const Path& /*path*/) override { return kProfile; }

  std::unique_ptr<WritableFile> create(const Path& path, const NewFile& options) override {
    return create_object(client_, path, options);
  }

  void create_marker(const Path& path) override { client_->send({kPut, path}).ok(); }

  std::unique_ptr<ReadableFile> open(const Path& path, std::int64_t tail_bytes) override {
    if (key_of(path).empty()) fail(ErrorCode::kStorage, "{} is not a file", quote(path));
    return open_object(client_, block_cache(), path, tail_bytes);
  }

  std::unique_ptr<FileLock> create_locked(const Path& path) override {
    std::unique_ptr<FileLock> lock = hold(path);
    const std::string name = name_of_this_process();
    client_->send({kPut, path, {}, {}, bytes_of(name)}).ok();
    committer_.probe(path, bytes_of(name));
    return lock;
  }

  LockProbe probe_lock(const Path& path) override {
    return {creator_of(path, read_tail(*client_, path, 256).bytes)};
  }

  // The listing also says why a request fails, as the reply to a HEAD cannot.
  std::optional<FileStatus> status(const Path& path) override {
    Call listing(*client_, listing_of(path, {{"max-keys", "1"}}));
    if (key_of(path).empty()) {
      page_in(listing.wait(), path);
      return FileStatus{.is_folder = true};
    }
    Call heading(*client_, {kHead, path});
    const Response& head = heading.wait();
    const Response& inside = listing.wait();
    if (head.is_ok() && (status_in(head).size > 0 || !inside.is_ok())) return status_in(head);
    // Where many versions have been deleted, a page may be empty and yet not the last.
    const Xml page = page_in(inside, path);
    if (!page.children("Contents").empty() || page.text("IsTruncated") == "true")
      return FileStatus{.is_folder = true};
    if (head.is_absent()) return std::nullopt;
    return status_in(head.ok());
  }

  void list(const Path& folder, const std::function<void(const std::string&)>& visit) override {
    const std::string prefix = prefix_of(folder);
    const auto visit_key = [&](std::string key) {
      if (key.ends_with('/')) key.pop_back();
      if (key.size() > prefix.size()) visit(key.substr(prefix.size()));  // Else it marks `folder`.
    };
    for (Fields query = {{"delimiter", "/"}};;) {
      const Response response = client_->send(listing_of(folder, query));
      const Xml page = page_in(response, folder);
      for (const Xml& object : page.children("Contents")) visit_key(object.text("Key"));
      for (const Xml& inner : page.children("CommonPrefixes")) visit_key(inner.text("Prefix"));
      if (page.text("IsTruncated") != "true") return;
      query.resize(1);
      if (query.emplace_back("continuation-token", page.text("NextContinuationToken"))
              .second.empty())
        fail(ErrorCode::kStorage, "cannot list {}: the server gives no next page", quote(folder));
    }
  }

  std::vector<Path> make_folders(const Path& folder) override {
    is_folder_or_free(*this, folder);
    return {};
  }

  void remove(const Path& path) override {
    if (key_of(path).empty()) return;
    const Response response = client_->send({kDelete, path});
    if (!response.is_absent()) response.ok();
  }

  void erase(const std::vector<Path>& paths) override {
    for (const Path& path : paths) remove(path);
  }

  void abort_unfinished(const Path& folder, std::string_view text) override {
    abort_uploads(*client_, folder, text);
  }

  void stage(const Proposal& proposal) override { create_marker(proposal.draft); }
  void commit(const Proposal& proposal) override { committer_.commit(proposal); }
  bool orders_commits(const Path& path) override { return committer_.enforces_conditions(path); }

  bool has_committed(const Path& path) override {
    const auto error = error_from([&] { read_tail(*client_, path, 1); });
    if (error && error->code() != ErrorCode::kNotFound) throw Error(*error);
    return !error;
  }

  Committed read_committed(const Path& path, std::int64_t max_bytes) override {
    const Tail tail = read_tail(*client_, path, max_bytes);
    check_file_size(path, tail.object_bytes, max_bytes);
    const ByteSpan bytes = bytes_of(tail.bytes);
    return {path, {bytes.begin(), bytes.end()}, tail.version};
  }

  void withdraw(const Path& path) override { remove(path); }
  bool settle(const Path& /*path*/) override { return true; }

  // Few stores take a condition on a copy, so what is small enough to be an index is put instead.
  void move(const Path& from, const Path& to, bool replace) override {
    const std::int64_t bytes = size_of(from);
    if (!replace && has_committed(to)) fail(ErrorCode::kAlreadyExists, "{} exists", quote(to));
    if (!replace && bytes <= kProfile.request_bytes) {
      committer_.put_if(to, read_committed(from, bytes).bytes, "");
    } else {
      copy_object(*client_, from, bytes, to);
    }
    remove(from);
  }

  bool share(const Path& from, const Path& to) override {
    copy_object(*client_, from, size_of(from), to);
    return true;
  }

 private:
  std::int64_t size_of(const Path& path) { return read_tail(*client_, path, 1).object_bytes; }

  /// It lives only while a file is open.
  std::shared_ptr<BlockCache> block_cache() {
    const MutexLock lock(mutex_);
    std::shared_ptr<BlockCache> cache = cache_.lock();
    if (!cache) cache_ = cache = make_block_cache();
    return cache;
  }

  const std::shared_ptr<Client> client_;
  Committer committer_;
  Mutex mutex_;
  std::weak_ptr<BlockCache> cache_ GUARDED_BY(mutex_);
};

struct SharedStorage {
  const pid_t process = ::getpid();
  Mutex mutex;
  std::string fingerprint GUARDED_BY(mutex);
  std::shared_ptr<Storage> storage GUARDED_BY(mutex);
};

/// Never destroyed. A forked child has none of the client's threads, so it starts anew.
SharedStorage& shared_storage() {
  static std::atomic<SharedStorage*> shared = new SharedStorage;
  if (shared.load()->process != ::getpid()) shared = new SharedStorage;
  return *shared;
}

}  // namespace
}  // namespace shardkeep::s3

namespace shardkeep {

std::shared_ptr<Storage> s3_storage() {
  s3::SharedStorage& shared = s3::shared_storage();
  const std::string fingerprint = s3::environment_fingerprint();
  const MutexLock lock(shared.mutex);
  if (!shared.storage || shared.fingerprint != fingerprint) {
    shared.storage = std::make_shared<s3::S3Storage>(s3::read_settings());
    shared.fingerprint = fingerprint;
  }
  return shared.storage;
}

}  // namespace shardkeep
