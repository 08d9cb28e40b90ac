#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardkeep {

enum class ErrorCode {
  kInvalidArgument,  ///< The caller's input is wrong in itself, or the ranks disagree about it.
  kMismatch,         ///< The checkpoint does not hold what a load asked for.
  kNotFound,         ///< There is no checkpoint at the path.
  kAlreadyExists,    ///< The path is taken, and overwriting was not asked for.
  kCorrupt,          ///< A file is damaged, incomplete or missing.
  kReplaced,         ///< The checkpoint was replaced or removed while it was being read.
  kUnsupported,      ///< A foreign or newer format, or a feature that this build lacks.
  kStorage,          ///< The file system refused or failed.
  kDevice,           ///< The accelerator's driver refused or failed.
  kOutOfMemory,
  kTimeout,        ///< A rank made no progress for too long.
  kCommunication,  ///< The ranks lost contact: the outcome is unknown and nothing was deleted.
  kInterrupted,    ///< A rank of a Python job was told to stop, as by Ctrl-C.
  kInternal,
};

/// Where an error happened, as far as that is known.
struct ErrorContext {
  std::optional<int> rank = {};
  std::string key = {};
  std::string file = {};
};

/// The one exception that Shardkeep throws. A collective call throws the same one on every rank.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, ErrorContext context = {})
      : std::runtime_error(message), code_(code), context_(std::move(context)) {}

  ErrorCode code() const noexcept { return code_; }

  /// The rank that failed, or the lowest one if several did. There is none if no one rank is at
  /// fault, as when the ranks' shards leave a gap in a tensor.
  std::optional<int> rank() const noexcept { return context_.rank; }

  /// The dotted name of the tensor or value concerned, or the first of several. It may be empty.
  const std::string& key() const noexcept { return context_.key; }

  /// The path of the file or folder concerned. It may be empty.
  const std::string& file() const noexcept { return context_.file; }

  const ErrorContext& context() const noexcept { return context_; }

 private:
  ErrorCode code_;
  ErrorContext context_;
};

}  // namespace shardkeep
