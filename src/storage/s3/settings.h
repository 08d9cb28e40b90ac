#pragma once

// Where the store is, by the environment and the configuration file that AWS's tools read.

#include <string>

namespace shardkeep::s3 {

/// Where the requests for one bucket go.
struct Origin {
  std::string url;   ///< Scheme, host and port.
  std::string root;  ///< What stands before a key in the path of a request: "" or "/BUCKET".
};

struct Settings {
  Origin origin_of(const std::string& bucket, const std::string& bucket_region) const;

  std::string endpoint = {};  ///< Empty for AWS itself.
  std::string region = "us-east-1";
  std::string ca_bundle = {};         ///< Empty for the system's certificates.
  std::string addressing_style = {};  ///< "path" or "virtual". Anything else chooses.
  int max_attempts = 9;
};

/// Throws kInvalidArgument for a setting that cannot be meant.
Settings read_settings();

/// Whether `text` may stand in a host name as one.
bool is_region(const std::string& text);

/// Changes with any variable that the settings or the credentials come from.
std::string environment_fingerprint();

}  // namespace shardkeep::s3
