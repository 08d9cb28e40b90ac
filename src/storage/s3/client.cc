#include "storage/s3/client.h"

#include <aws/auth/credentials.h>
#include <aws/common/system_info.h>
#include <aws/common/uri.h>
#include <aws/http/request_response.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/tls_channel_handler.h>
#include <aws/s3/s3_client.h>
#include <netdb.h>

#include <atomic>
#include <random>

#include "base/mutex.h"
#include "storage/s3/crt.h"
#include "storage/s3/failures.h"
#include "storage/s3/xml.h"

namespace shardkeep::s3 {
namespace {

constexpr std::size_t kSchemeLength = std::string_view("s3://").size();
constexpr int kMostEventLoops = 4;
constexpr int kMostCrowdedAttempts = 16;
constexpr Duration kFirstBackoff(50);
constexpr std::chrono::seconds kLongestBackoff(20);

/// The library divides a longer read.
constexpr std::int64_t kLongestRange = 16 << 20;

using Encoder = int (*)(aws_byte_buf*, const aws_byte_cursor*);

std::string encoded(Encoder encoder, std::string_view text) {
  const aws_byte_cursor cursor = cursor_of(text);
  return appended_by([&](aws_byte_buf* result) { return encoder(result, &cursor); },
                     "encode a key");
}

/// The path and the query.
std::string target_of(const Request& request, const Origin& origin) {
  std::string target = origin.root;
  if (!request.operation.is_on_bucket || target.empty()) target += "/";
  if (!request.operation.is_on_bucket)
    target += encoded(aws_byte_buf_append_encoding_uri_path, key_of(request.path));
  for (char separator = '?'; const auto& [name, value] : request.query) {
    target += fmt::format("{}{}={}", std::exchange(separator, '&'), name,
                          encoded(aws_byte_buf_append_encoding_uri_param, value));
  }
  return target;
}

void copy_headers(const aws_http_headers* from, Response& to) {
  for (std::size_t i = 0; from != nullptr && i < aws_http_headers_count(from); ++i) {
    aws_http_header header = {};
    aws_http_headers_get_index(from, i, &header);
    std::string name(view_of(header.name));
    for (char& letter : name) letter = static_cast<char>(std::tolower(letter));
    to.headers[name] = view_of(header.value);
  }
}

/// After a failed handshake, the TLS library holds the connection for 10 to 30 s to hide its
/// timing, and the client then tries again. A certificate that is not trusted would take minutes to
/// report.
std::atomic<int> failed_handshakes = 0;

void on_handshake(aws_channel_handler* /*handler*/, aws_channel_slot* /*slot*/, int error,
                  void* /*data*/) {
  if (error == AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE) ++failed_handshakes;
}

Owned<aws_tls_ctx, aws_tls_ctx_release> verifying_tls(const std::string& ca_bundle) {
  aws_tls_ctx_options options;
  aws_tls_ctx_options_init_default_client(&options, allocator());
  const Owned<aws_tls_ctx_options, aws_tls_ctx_options_clean_up> cleanup(&options);
  const std::string action = ca_bundle.empty()
                                 ? "read the system's certificates; set AWS_CA_BUNDLE"
                                 : fmt::format("read the certificates in {}", quote(ca_bundle));
  if (!ca_bundle.empty() && aws_tls_ctx_options_override_default_trust_store_from_path(
                                &options, nullptr, ca_bundle.c_str()) != AWS_OP_SUCCESS) {
    fail_to(action);
  }
  return Owned<aws_tls_ctx, aws_tls_ctx_release>(
      checked(aws_tls_client_ctx_new(allocator(), &options), action));
}

}  // namespace

std::string bucket_of(const Path& url) {
  const std::string& text = url.native();
  return text.substr(kSchemeLength, text.find('/', kSchemeLength) - kSchemeLength);
}

std::string key_of(const Path& url) {
  const std::size_t slash = url.native().find('/', kSchemeLength);
  if (slash == std::string::npos) return "";
  std::string key = Path(url.native().substr(slash)).lexically_normal().relative_path();
  if (key.ends_with('/')) key.pop_back();
  return key;
}

std::string copy_source(const Path& url) {
  return encoded(aws_byte_buf_append_encoding_uri_path,
                 fmt::format("/{}/{}", bucket_of(url), key_of(url)));
}

bool Response::is_absent() const { return error && error->code() == ErrorCode::kNotFound; }

const Response& Response::ok() const {
  if (error) throw Error(*error);
  return *this;
}

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

struct Client::Shared {
  std::string region_of(const std::string& bucket) {
    const MutexLock lock(mutex);
    return regions.try_emplace(bucket, settings.region).first->second;
  }

  void set_region(const std::string& bucket, const std::string& region) {
    const MutexLock lock(mutex);
    regions[bucket] = region;
  }

  Settings settings;
  Owned<aws_client_bootstrap, aws_client_bootstrap_release> bootstrap;
  Owned<aws_credentials_provider, aws_credentials_provider_release> credentials;
  Owned<aws_s3_client, aws_s3_client_release> client;
  std::atomic<bool> has_had_reply = false;
  Mutex mutex;
  std::map<std::string, std::string> regions GUARDED_BY(mutex);  ///< By bucket.
};

Client::Client(Settings settings) : shared_(std::make_unique<Shared>()) {
  constexpr std::string_view kAction = "start the S3 client";
  Shared& own = *shared_;
  own.settings = std::move(settings);
  const aws_s3_client_bootstrap_options threads = {
      .event_loop_count = static_cast<std::uint16_t>(
          std::min<std::size_t>(aws_system_info_processor_count(), kMostEventLoops))};
  own.bootstrap.reset(checked(aws_s3_client_bootstrap_default(allocator(), &threads), kAction));
  const auto tls = verifying_tls(own.settings.ca_bundle);
  const aws_credentials_provider_chain_default_options chain = {.bootstrap = own.bootstrap.get(),
                                                                .tls_ctx = tls.get()};
  own.credentials.reset(
      checked(aws_credentials_provider_new_chain_default(allocator(), &chain), kAction));

  aws_tls_connection_options connection;
  aws_tls_connection_options_init_from_ctx(&connection, tls.get());
  const Owned<aws_tls_connection_options, aws_tls_connection_options_clean_up> cleanup(&connection);
  connection.on_negotiation_result = on_handshake;
  aws_signing_config_aws signing;
  aws_s3_init_default_signing_config(&signing, cursor_of(own.settings.region),
                                     own.credentials.get());
  const int retries = own.settings.max_attempts - 1;
  const aws_s3_client_config config = {
      .max_active_connections_override = kProfile.requests_in_flight,
      .region = cursor_of(own.settings.region),
      .client_bootstrap = own.bootstrap.get(),
      .tls_connection_options = &connection,
      .signing_config = &signing,
      .part_size = kLongestRange,
      .throughput_target_gbps = 25,  // With less, it would open fewer connections than allowed.
      .retry_config = {.max_retries = static_cast<std::size_t>(retries),
                       .backoff_scale_factor_ms = kFirstBackoff.count(),
                       .max_backoff_secs = kLongestBackoff.count(),
                       .retry_mode = retries > 0 ? AWS_S3_RETRY_MODE_EXPONENTIAL_BACKOFF
                                                 : AWS_S3_RETRY_MODE_NONE}};
  own.client.reset(checked(aws_s3_client_new(allocator(), &config), kAction));
}

Client::~Client() = default;

Response Client::send(Request request) { return Call(*this, std::move(request)).wait(); }

/// One request of the library's, with the retries that it makes itself.
class Call::Attempt {
 public:
  Attempt(Client::Shared& client, const Request& request)
      : request_(request),
        region_(client.region_of(bucket_of(request.path))),
        origin_(client.settings.origin_of(bucket_of(request.path), region_)),
        destination_(
            aws_byte_buf_from_empty_array(request.destination.data(), request.destination.size())) {
    aws_uri endpoint;
    const aws_byte_cursor url = cursor_of(origin_.url);
    if (aws_uri_init_parse(&endpoint, allocator(), &url) != AWS_OP_SUCCESS)
      fail_to(fmt::format("use the S3 endpoint {}", quote(origin_.url)));
    const Owned<aws_uri, aws_uri_clean_up> cleanup(&endpoint);
    host_ = view_of(*aws_uri_host_name(&endpoint));
    aws_signing_config_aws signing;
    aws_s3_init_default_signing_config(&signing, cursor_of(region_), client.credentials.get());
    const auto message = make_message();
    const bool is_range = !request.destination.empty();
    const aws_s3_meta_request_options options = {
        .type = is_range ? AWS_S3_META_REQUEST_TYPE_GET_OBJECT : AWS_S3_META_REQUEST_TYPE_DEFAULT,
        .operation_name = cursor_of(request.operation.name),
        .signing_config = &signing,
        .message = message.get(),
        .recv_buffer = is_range ? &destination_ : nullptr,
        .request_body = request.body.empty() ? aws_byte_cursor() : cursor_of(text_of(request.body)),
        .user_data = this,
        .headers_callback = on_headers,
        .body_callback = is_range ? nullptr : on_body,
        .finish_callback = on_finish,
        .shutdown_callback = on_shutdown,
        .endpoint = &endpoint};
    running_.reset(
        checked(aws_s3_client_make_meta_request(client.client.get(), &options),
                fmt::format("{} {}", request.operation.action, quote(request.path.native()))));
  }
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  ~Attempt() {
    if (running_) aws_s3_meta_request_cancel(running_.get());
    await_shutdown();
  }

  const std::string& region() const { return region_; }

  /// After `finish`: whether it was never sent, since another had just failed to connect. The
  /// library then withholds the host's address for a moment, and calls that a failure of DNS.
  bool was_crowded_out() const {
    if (error_ != AWS_IO_DNS_QUERY_FAILED) return false;
    addrinfo* found = nullptr;
    if (::getaddrinfo(host_.c_str(), nullptr, nullptr, &found) != 0) return false;
    ::freeaddrinfo(found);
    return true;
  }

  /// Waits until it has finished, or else returns true as soon as a handshake fails.
  bool meets_failed_handshake() {
    const MutexLock lock(mutex_);
    while (!is_finished_ && failed_handshakes == failed_before_)
      changed_.wait_until(mutex_, Clock::now() + kFirstBackoff);
    return !is_finished_;
  }

  /// Cancels `attempt`, which has no spans, and leaves it to delete itself.
  static Response give_up(std::unique_ptr<Attempt> attempt) {
    Response response = {.error = describe_failure(attempt->request_, {},
                                                   AWS_IO_TLS_ERROR_NEGOTIATION_FAILURE,
                                                   attempt->origin_.url)};
    const auto running = std::move(attempt->running_);
    aws_s3_meta_request_cancel(running.get());
    attempt.release()->deletes_itself_ = true;
    return response;
  }

  Response finish() {
    await_shutdown();
    response_.received = static_cast<std::int64_t>(destination_.len);
    if (error_ != 0) response_.error = describe_failure(request_, response_, error_, origin_.url);
    return std::move(response_);
  }

 private:
  Owned<aws_http_message, aws_http_message_release> make_message() const {
    Owned<aws_http_message, aws_http_message_release> message(
        aws_http_message_new_request(allocator()));
    const std::string_view method = request_.operation.method;
    aws_http_message_set_request_method(message.get(), cursor_of(method));
    aws_http_message_set_request_path(message.get(), cursor_of(target_of(request_, origin_)));
    Fields headers = request_.headers;
    if (method == "PUT" || method == "POST")
      headers.emplace_back("Content-Length", std::to_string(request_.body.size()));
    for (const auto& [name, value] : headers)
      aws_http_message_add_header(message.get(), {cursor_of(name), cursor_of(value)});
    return message;
  }

  // The library keeps the request until it has finished, and only then shuts it down.
  void await_shutdown() {
    running_.reset();
    const MutexLock lock(mutex_);
    while (!is_shut_down_) changed_.wait(mutex_);
  }

  static int on_headers(aws_s3_meta_request* /*request*/, const aws_http_headers* headers,
                        int /*status*/, void* self) {
    copy_headers(headers, static_cast<Attempt*>(self)->response_);
    return AWS_OP_SUCCESS;
  }

  static int on_body(aws_s3_meta_request* /*request*/, const aws_byte_cursor* body,
                     std::uint64_t /*offset*/, void* self) {
    static_cast<Attempt*>(self)->response_.body += view_of(*body);
    return AWS_OP_SUCCESS;
  }

  static void on_finish(aws_s3_meta_request* /*request*/, const aws_s3_meta_request_result* result,
                        void* self) {
    Attempt& attempt = *static_cast<Attempt*>(self);
    attempt.error_ = result->error_code;
    attempt.response_.status = result->response_status;
    copy_headers(result->error_response_headers, attempt.response_);
    if (result->error_response_body != nullptr)
      attempt.response_.body = view_of(aws_byte_cursor_from_buf(result->error_response_body));
    const MutexLock lock(attempt.mutex_);
    attempt.is_finished_ = true;
    attempt.changed_.notify_all();
  }

  static void on_shutdown(void* self) {
    Attempt& attempt = *static_cast<Attempt*>(self);
    const std::unique_ptr<Attempt> orphan(attempt.deletes_itself_ ? &attempt : nullptr);
    const MutexLock lock(attempt.mutex_);
    attempt.is_shut_down_ = true;
    attempt.changed_.notify_all();
  }

  const Request& request_;
  const std::string region_;
  const Origin origin_;
  std::string host_;
  const int failed_before_ = failed_handshakes;
  bool deletes_itself_ = false;
  Owned<aws_s3_meta_request, aws_s3_meta_request_release> running_;

  // The library's threads have these until it is shut down.
  aws_byte_buf destination_;
  Response response_;
  int error_ = 0;

  Mutex mutex_;
  CondVar changed_;
  bool is_finished_ GUARDED_BY(mutex_) = false;
  bool is_shut_down_ GUARDED_BY(mutex_) = false;
};

Call::Call(Client& client, Request request)
    : client_(*client.shared_),
      request_(std::move(request)),
      attempt_(std::make_unique<Attempt>(client_, request_)) {}

Call::~Call() = default;

// The library knows neither that a bucket may be in another region, nor that R2 and GCS throttle
// with 429.
const Response& Call::wait() {
  for (int attempts = 1, crowded_out = 0; attempt_; ++attempts) {
    std::unique_ptr<Attempt> last = std::move(attempt_);
    // Once the server has answered, a failed handshake is a passing fault like any other.
    const bool has_spans = !request_.body.empty() || !request_.destination.empty();
    if (!client_.has_had_reply && !has_spans && last->meets_failed_handshake())
      return response_ = Attempt::give_up(std::move(last));
    response_ = last->finish();
    if (response_.status != 0) client_.has_had_reply = true;
    if (response_.is_ok()) break;
    std::string region = response_.header("x-amz-bucket-region");
    if (region.empty()) region = Xml(response_.body).text("Region");
    const bool is_elsewhere = response_.status / 100 == 3 || response_.status == 400;
    if (is_elsewhere && attempts <= 2 && is_region(region) && region != last->region()) {
      client_.set_region(bucket_of(request_.path), region);
    } else if (response_.status == 429 && attempts < client_.settings.max_attempts) {
      const Duration most =
          std::min<Duration>(kFirstBackoff * (1 << std::min(attempts, 16)), kLongestBackoff);
      std::this_thread::sleep_for(Duration(std::random_device()() % most.count()));
    } else if (last->was_crowded_out() && ++crowded_out < kMostCrowdedAttempts) {
      --attempts;  // It was none.
    } else {
      break;
    }
    attempt_ = std::make_unique<Attempt>(client_, request_);
  }
  return response_;
}

}  // namespace shardkeep::s3
