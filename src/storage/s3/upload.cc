#include "storage/s3/upload.h"

#include <deque>

#include "base/copy_bytes.h"
#include "base/errors.h"
#include "base/sign_of_life.h"
#include "storage/s3/xml.h"

namespace shardkeep::s3 {
namespace {

/// The store copies this much well within the time that a connection may stay silent.
constexpr std::int64_t kCopyPartBytes = 64 << 20;
constexpr std::size_t kCopiesInFlight = 16;

/// A multipart upload. Unless it has been completed, destroying it aborts it.
class Multipart {
 public:
  Multipart(Client& client, Path path) : client_(client), path_(std::move(path)) {
    const Response begun = client_.send({kBeginUpload, path_, {{"uploads", ""}}});
    id_ = Xml(begun.ok().body).text("UploadId");
    if (id_.empty()) fail(ErrorCode::kStorage, "cannot write {}: no upload began", quote(path_));
  }
  Multipart(const Multipart&) = delete;
  Multipart& operator=(const Multipart&) = delete;

  ~Multipart() {
    in_flight_.clear();
    if (id_.empty()) return;
    error_from([&] { client_.send({kAbortUpload, path_, {{"uploadId", id_}}}); });
  }

  std::size_t in_flight() const { return in_flight_.size(); }

  void start_part(const Operation& operation, Fields headers, ByteSpan body) {
    if (++started_ > kProfile.most_parts) {
      fail(ErrorCode::kUnsupported, "cannot write {}: it has grown past {} parts", quote(path_),
           kProfile.most_parts);
    }
    const Fields query = {{"partNumber", std::to_string(started_)}, {"uploadId", id_}};
    in_flight_.emplace_back(client_, Request{operation, path_, query, std::move(headers), body});
  }

  /// Whether the store knows nothing of such a part, as Google's does not of one that is copied.
  bool oldest_is_unknown() {
    const int status = in_flight_.front().wait().status;
    return status == 400 || status == 501;
  }

  void await_oldest() {
    const Response& response = in_flight_.front().wait();
    if (response.is_absent()) refuse_aborted();
    std::string tag = Xml(response.ok().body).text("ETag");  // That of a copy is there.
    if (tag.empty()) tag = response.header("etag");
    listing_ += fmt::format("<Part><PartNumber>{}</PartNumber><ETag>{}</ETag></Part>",
                            started_ - std::ssize(in_flight_) + 1, tag);
    in_flight_.pop_front();
    sign_of_life()();
  }

  void complete(std::int64_t bytes) {
    while (!in_flight_.empty()) await_oldest();
    const std::string body =
        fmt::format("<CompleteMultipartUpload>{}</CompleteMultipartUpload>", listing_);
    const Response ended =
        client_.send({kEndUpload, path_, {{"uploadId", id_}}, {}, bytes_of(body)});
    // After a lost reply, the retry finds no upload, but the object.
    if (!ended.is_absent()) {
      ended.ok();
    } else if (client_.send({kHead, path_}).header("content-length") != std::to_string(bytes)) {
      refuse_aborted();
    }
    id_.clear();
  }

 private:
  [[noreturn]] void refuse_aborted() const {
    fail(ErrorCode::kStorage, "the upload of {} was aborted, as by another job's sweep",
         quote(path_));
  }

  Client& client_;
  const Path path_;
  std::string id_;
  std::int64_t started_ = 0;
  std::deque<Call> in_flight_;
  std::string listing_;  ///< Of the parts that have arrived.
};

/// Its buffers take turns: one is filled while the others are being sent.
class NewObject final : public WritableFile {
 public:
  NewObject(std::shared_ptr<Client> client, Path path, const NewFile& options)
      : client_(std::move(client)),
        path_(std::move(path)),
        part_bytes_(kProfile.part_bytes(options.expected_bytes)),
        buffers_(options.parts) {
    if (buffers_.size() >= part_bytes_) return;
    own_buffer_ = std::make_unique_for_overwrite<std::byte[]>(part_bytes_);
    buffers_ = {own_buffer_.get(), part_bytes_};
  }

  void append(std::span<const ByteSpan> parts) override {
    for (ByteSpan rest : parts) {
      while (!rest.empty()) {
        if (filled_ == part_bytes_) send_part();
        if (upload_ && upload_->in_flight() == buffer_count()) upload_->await_oldest();
        const ByteSpan taken = rest.first(std::min(rest.size(), part_bytes_ - filled_));
        copy_bytes(taken, &current()[filled_]);
        filled_ += taken.size();
        rest = rest.subspan(taken.size());
      }
    }
  }

  void finish() override {
    if (!upload_) {
      client_->send({kPut, path_, {}, {}, current().first(filled_)}).ok();
      return;
    }
    const std::size_t bytes = sent_ * part_bytes_ + filled_;
    send_part();
    upload_->complete(static_cast<std::int64_t>(bytes));
  }

 private:
  std::size_t buffer_count() const { return buffers_.size() / part_bytes_; }
  std::span<std::byte> current() const {
    return buffers_.subspan(sent_ % buffer_count() * part_bytes_, part_bytes_);
  }

  void send_part() {
    if (!upload_) upload_.emplace(*client_, path_);
    upload_->start_part(kPutPart, {}, current().first(std::exchange(filled_, 0)));
    ++sent_;
  }

  const std::shared_ptr<Client> client_;
  const Path path_;
  const std::size_t part_bytes_;
  std::unique_ptr<std::byte[]> own_buffer_;
  std::span<std::byte> buffers_;
  std::size_t sent_ = 0;    ///< Parts.
  std::size_t filled_ = 0;  ///< Bytes of the current one.
  std::optional<Multipart> upload_;
};

/// False, having done nothing, if the store cannot.
bool copy_in_parts(Client& client, const Fields::value_type& source, std::int64_t bytes,
                   const Path& to) {
  const std::int64_t part_bytes = std::max(kCopyPartBytes, kProfile.part_bytes(bytes));
  Multipart upload(client, to);
  for (std::int64_t start = 0; start < bytes; start += part_bytes) {
    if (upload.in_flight() == kCopiesInFlight) upload.await_oldest();
    const std::string range =
        fmt::format("bytes={}-{}", start, std::min(start + part_bytes, bytes) - 1);
    upload.start_part(kCopyPart, {source, {"x-amz-copy-source-range", range}}, {});
    if (start == 0 && upload.oldest_is_unknown()) return false;
  }
  upload.complete(bytes);
  return true;
}

/// Calls `visit` with the key and the id of each upload, and returns whether there was any.
bool list_uploads(Client& client, const Path& folder, const std::string& prefix,
                  const std::function<void(const std::string&, const std::string&)>& visit) {
  bool found = false;
  for (Fields query = {{"uploads", ""}, {"prefix", prefix}};;) {
    const Response response = client.send({kListUploads, folder, query});
    const Xml page(response.ok().body);
    for (const Xml& upload : page.children("Upload")) {
      found = true;
      visit(upload.text("Key"), upload.text("UploadId"));
    }
    if (page.text("IsTruncated") != "true") return found;
    query.resize(2);
    query.emplace_back("key-marker", page.text("NextKeyMarker"));
    query.emplace_back("upload-id-marker", page.text("NextUploadIdMarker"));
  }
}

}  // namespace

std::unique_ptr<WritableFile> create_object(std::shared_ptr<Client> client, const Path& path,
                                            const NewFile& options) {
  return std::make_unique<NewObject>(std::move(client), path, options);
}

void copy_object(Client& client, const Path& from, std::int64_t bytes, const Path& to) {
  const Fields::value_type source = {"x-amz-copy-source", copy_source(from)};
  if (bytes <= kCopyPartBytes || !copy_in_parts(client, source, bytes, to))
    client.send({kCopy, to, {}, {source}}).ok();
  sign_of_life()();
}

void abort_uploads(Client& client, const Path& folder, std::string_view text) {
  const std::string prefix = key_of(folder).empty() ? "" : key_of(folder) + "/";
  const auto abort_if_meant = [&](const std::string& key, const std::string& id) {
    if (!key.starts_with(prefix)) return;
    const std::string name = key.substr(prefix.size());
    if (name.find(text) == std::string::npos || name.find('/') != std::string::npos) return;
    const Response response = client.send({kAbortUpload, folder / name, {{"uploadId", id}}});
    if (!response.is_absent()) response.ok();
  };
  if (list_uploads(client, folder, prefix, abort_if_meant)) return;
  // MinIO takes a prefix for a whole key. Elsewhere a policy may forbid a look at all the bucket.
  error_from([&] { list_uploads(client, folder, "", abort_if_meant); });
}

}  // namespace shardkeep::s3
