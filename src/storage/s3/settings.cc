#include "storage/s3/settings.h"

#include <aws/sdkutils/aws_profile.h>
#include <strings.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <regex>

#include "base/errors.h"
#include "codec/checksum.h"
#include "storage/s3/crt.h"

namespace shardkeep::s3 {
namespace {

using AwsString = Owned<aws_string, aws_string_destroy>;

AwsString aws_string_of(const std::string& text) {
  return AwsString(aws_string_new_from_c_str(allocator(), text.c_str()));
}

std::string trimmed(const std::string& text) {
  constexpr const char* kBlanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(kBlanks);
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(kBlanks) + 1 - first);
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : trimmed(value);
}

std::string first_of(std::initializer_list<std::string> choices) {
  for (const std::string& choice : choices) {
    if (!choice.empty()) return choice;
  }
  return "";
}

/// The chosen profile of ~/.aws/config and ~/.aws/credentials. What it lacks is empty.
class Profile {
 public:
  Profile() {
    const AwsString config_path(aws_get_config_file_path(allocator(), nullptr));
    const AwsString credentials_path(aws_get_credentials_file_path(allocator(), nullptr));
    config_ = read(config_path, AWS_PST_CONFIG);
    merged_.reset(aws_profile_collection_new_from_merge(
        allocator(), config_.get(), read(credentials_path, AWS_PST_CREDENTIALS).get()));
    const AwsString name(aws_get_profile_name(allocator(), nullptr));
    if (merged_) profile_ = aws_profile_collection_get_profile(merged_.get(), name.get());
    // Its endpoint would be missed, and the data sent elsewhere.
    if (profile_ == nullptr && text_of_aws(name.get()) != "default") {
      fail(ErrorCode::kInvalidArgument, "the AWS profile {} is not in {}",
           quote(text_of_aws(name.get())), quote(text_of_aws(config_path.get())));
    }
  }

  std::string operator[](const char* name) const {
    const aws_profile_property* property = find(profile_, name);
    return property == nullptr ? "" : text_of_aws(aws_profile_property_get_value(property));
  }

  /// A setting that is nested under `s3 =` in the profile, or in its section of services.
  std::string for_s3(const char* name) const {
    const aws_profile* services = config_ ? aws_profile_collection_get_section(
                                                config_.get(), AWS_PROFILE_SECTION_TYPE_SERVICES,
                                                aws_string_of((*this)["services"]).get())
                                          : nullptr;
    return first_of({nested(services, name), nested(profile_, name)});
  }

 private:
  using Collection = Owned<aws_profile_collection, aws_profile_collection_release>;

  static Collection read(const AwsString& path, aws_profile_source_type type) {
    if (!path) return nullptr;
    Collection found(aws_profile_collection_new_from_file(allocator(), path.get(), type));
    if (!found && ::access(aws_string_c_str(path.get()), R_OK) == 0 &&
        aws_last_error() == AWS_ERROR_SDKUTILS_PARSE_FATAL) {
      fail(ErrorCode::kInvalidArgument, "{} cannot be parsed", quote(text_of_aws(path.get())));
    }
    return found;
  }

  static std::string text_of_aws(const aws_string* text) {
    return text == nullptr ? "" : aws_string_c_str(text);
  }

  static const aws_profile_property* find(const aws_profile* section, const char* name) {
    return section == nullptr ? nullptr
                              : aws_profile_get_property(section, aws_string_of(name).get());
  }

  static std::string nested(const aws_profile* section, const char* name) {
    const aws_profile_property* s3 = find(section, "s3");
    if (s3 == nullptr) return "";
    return text_of_aws(aws_profile_property_get_sub_property(s3, aws_string_of(name).get()));
  }

  Collection config_;
  Collection merged_;
  const aws_profile* profile_ = nullptr;
};

/// It is not repeated in the error, since it may have a password in it.
std::string checked_endpoint(std::string url) {
  static const std::regex form(R"(https?://([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?(/[\w./~-]*)?)",
                               std::regex::icase);
  if (!url.empty() && !std::regex_match(url, form)) {
    fail(ErrorCode::kInvalidArgument,
         "the S3 endpoint, from AWS_ENDPOINT_URL or the AWS profile, must be like "
         "https://HOST or http://HOST:PORT");
  }
  while (url.ends_with('/')) url.pop_back();
  return url;
}

int checked_attempts(const std::string& text) {
  int attempts = 0;
  const auto parsed = std::from_chars(text.data(), std::to_address(text.end()), attempts);
  if (parsed.ptr != std::to_address(text.end()) || attempts < 1 || attempts > 60) {
    fail(ErrorCode::kInvalidArgument, "AWS_MAX_ATTEMPTS is {}, and must be from 1 to 60",
         quote(text));
  }
  return attempts;
}

}  // namespace

Origin Settings::origin_of(const std::string& bucket, const std::string& bucket_region) const {
  const std::string url = endpoint.empty()
                              ? fmt::format("https://s3.{}.amazonaws.com{}", bucket_region,
                                            bucket_region.starts_with("cn-") ? ".cn" : "")
                              : endpoint;
  const std::size_t host = url.find("//") + 2;
  const std::size_t path = std::min(url.find('/', host), url.size());
  // A dot would not match the certificate, and the others are not allowed in a host name.
  const bool suits_host =
      bucket.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-") == std::string::npos;
  if (addressing_style == "virtual" ||
      (addressing_style != "path" && endpoint.empty() && suits_host)) {
    return {url.substr(0, path).insert(host, bucket + "."), url.substr(path)};
  }
  return {url.substr(0, path), url.substr(path) + "/" + bucket};
}

Settings read_settings() {
  const Profile profile;
  Settings settings;
  const std::string ignores = first_of({variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"),
                                        profile["ignore_configured_endpoint_urls"]});
  if (::strcasecmp(ignores.c_str(), "true") != 0) {
    settings.endpoint =
        checked_endpoint(first_of({variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL"),
                                   profile.for_s3("endpoint_url"), profile["endpoint_url"]}));
  }
  settings.region = first_of(
      {variable("AWS_REGION"), variable("AWS_DEFAULT_REGION"), profile["region"], settings.region});
  if (!is_region(settings.region))
    fail(ErrorCode::kInvalidArgument, "{} is not the name of an AWS region",
         quote(settings.region));
  settings.ca_bundle = first_of({variable("AWS_CA_BUNDLE"), profile["ca_bundle"]});
  settings.addressing_style = profile.for_s3("addressing_style");
  const std::string attempts = first_of({variable("AWS_MAX_ATTEMPTS"), profile["max_attempts"]});
  if (!attempts.empty()) settings.max_attempts = checked_attempts(attempts);
  return settings;
}

bool is_region(const std::string& text) {
  static const std::regex form(R"([\w-]{1,63})");
  return std::regex_match(text, form);
}

std::string environment_fingerprint() {
  std::string all;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("AWS_") || text.starts_with("HOME=")) all.append(text).push_back('\0');
  }
  return fmt::format("{:x}", checksum(bytes_of(all)));
}

}  // namespace shardkeep::s3
