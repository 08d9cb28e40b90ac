#pragma once

// The command line of ckpt-convert.

#include <CLI/App.hpp>
#include <optional>
#include <string>
#include <vector>

#include "convert/convert.h"

namespace shardkeep::cli {

/// As typed. What was not given is absent.
struct ConvertArguments {
  /// Makes `app` parse into this.
  void declare(CLI::App& app);

  /// Throws a CLI::ValidationError if the call is wrong whatever the files hold.
  ConvertOptions interpret() const;

  std::string source;
  std::string destination;
  std::string to;
  std::optional<int> ranks;
  std::optional<int> tp;
  std::optional<int> pp;
  std::optional<int> ep;
  std::optional<std::string> map;
  bool dequantize = false;
  std::vector<std::string> average;
  std::vector<std::string> rules;
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  std::vector<std::string> renames;
  std::optional<std::string> dtype;
  std::optional<std::string> config;
  std::optional<std::string> memory;
  std::optional<std::string> max_file_size;
  bool compress = false;
  bool overwrite = false;
  bool dry_run = false;
  bool no_mpi = false;
};

}  // namespace shardkeep::cli
