#include "storage/s3/failures.h"

#include <aws/auth/auth.h>
#include <aws/io/tls_channel_handler.h>

#include "storage/s3/crt.h"
#include "storage/s3/xml.h"

namespace shardkeep::s3 {
namespace {

std::string cause_without_reply(int error, const std::string& origin) {
  if (error >> AWS_ERROR_ENUM_STRIDE_BITS == AWS_C_AUTH_PACKAGE_ID) {
    return "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
           "AWS_PROFILE";
  }
  if (aws_error_code_is_tls(error)) {
    return fmt::format(
        "TLS with {} failed ({}); if a private authority signed its certificate, set AWS_CA_BUNDLE",
        origin, aws_error_str(error));
  }
  return fmt::format("the request to {} failed ({})", origin, aws_error_str(error));
}

std::string advice_for(const Request& request, int status, const std::string& code) {
  if (code == "NoSuchBucket")
    return fmt::format("the bucket {} does not exist", quote(bucket_of(request.path)));
  if (code == "InvalidAccessKeyId") return "the access key is unknown";
  if (code == "SignatureDoesNotMatch") return "the secret key is wrong";
  if (code == "ExpiredToken" || code == "InvalidToken" || code == "InvalidTokenId")
    return "the session token has expired or is wrong";
  if (code == "AccessDenied")
    return fmt::format("access is denied, and this needs {}", request.operation.permission);
  if (status == 403 && code.empty()) {
    return fmt::format("the keys are wrong, or lack {}", request.operation.permission);
  }
  return status == 404 ? "it does not exist" : "the server refused";
}

}  // namespace

Error describe_failure(const Request& request, const Response& response, int library_error,
                       const std::string& origin) {
  const Xml reply(response.body);
  const std::string code = reply.text("Code");
  std::string cause;
  if (response.status < 300 && code.empty()) {
    cause = cause_without_reply(library_error, origin);
  } else {
    const std::string words = fmt::format(" {}: {}", code, reply.text("Message"));
    cause = fmt::format("{} ({} answered {}{})", advice_for(request, response.status, code), origin,
                        response.status, code.empty() ? "" : abbreviate(printable(words)));
  }
  // A 404 of another kind may come from something that is no S3 server, and is no proof of absence.
  const bool is_absent =
      response.status == 404 && (code == "NoSuchKey" || code == "NoSuchUpload" ||
                                 std::string_view(request.operation.name) == kHead.name);
  return make_error(is_absent ? ErrorCode::kNotFound : ErrorCode::kStorage, "cannot {} {}: {}",
                    request.operation.action, quote(request.path), cause);
}

}  // namespace shardkeep::s3
