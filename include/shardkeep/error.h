#pragma once

#include <stdexcept>
#include <string>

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

/// The one exception that Shardkeep throws. A collective call throws the same one on every rank.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace shardkeep
