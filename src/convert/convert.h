#pragma once

// A conversion opens its source as a Checkpoint, edits only the list of entries, and writes through
// a Target. Every process plans the same output files, so they divide the work without messages.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "convert/edit.h"
#include "convert/sharding.h"
#include "convert/splice.h"
#include "engine/pipeline/monitor.h"
#include "shardkeep/megatron.h"
#include "storage/storage.h"

namespace shardkeep {

inline constexpr std::int64_t kLeastConvertMemory = 8 << 20;

struct OutputFile {
  std::string name;
  std::int64_t bytes = 0;  ///< Of what it holds, without the format's own.
};

/// What a conversion is about to do.
struct ConvertPlan {
  const Entries& entries;
  const Edited& edited;
  std::vector<OutputFile> files;  ///< That hold data.
  std::vector<OutputFile> companions;
  bool shares_files = false;   ///< With the source, where the file system can.
  std::int64_t own_bytes = 0;  ///< That this process will move.
};

struct ConvertOptions {
  enum class Target : std::uint8_t { kShardkeep, kSafetensorsFile, kSafetensorsFolder, kDcp };

  /// With kByFile, the source's names tell the direction.
  enum class Map : std::uint8_t { kNone, kMegatronToHub, kHubToMegatron, kByFile };

  Target target = Target::kShardkeep;
  /// Not for kSafetensorsFile. Without it, a Shardkeep checkpoint whose bytes stay the same keeps
  /// its files, kSafetensorsFolder has whole tensors, and otherwise each process is one rank.
  std::optional<int> ranks = {};
  std::vector<ShardRule> rules = {};
  /// For kShardkeep and kDcp, with that many `ranks`. It comes before the `rules`.
  std::optional<megatron::Parallelism> parallelism = {};
  Map map = Map::kNone;  ///< It comes after the filters, and before the other edits.
  Path map_file = {};
  bool dequantize = false;  ///< On the way to Megatron.
  Edits edits = {};
  Path config = {};                             ///< To put beside the weights as config.json.
  std::int64_t max_file_bytes = 5'000'000'000;  ///< For kSafetensorsFolder without `ranks`.
  std::int64_t memory = 256 << 20;              ///< At least kLeastConvertMemory.
  bool compress = false;                        ///< For kShardkeep.
  bool overwrite = false;
  bool dry_run = false;  ///< Stops after `on_plan`, having changed nothing.

  /// If there are any, the mean of these and the source takes its place, after the filters and
  /// before the map.
  std::vector<Path> average = {};
  /// If there are any, the tensors that they make take the place of the source, before all else.
  std::vector<Splice> splices = {};
  /// The text of files to put beside the weights, by name, in place of any of the source's.
  std::map<std::string, std::string> companions = {};

  /// What an error says could not be done. The default names the source and the destination.
  std::string action = {};
  /// A sync or a search of one large file shows no progress. A process that dies ends the job
  /// anyway.
  Duration timeout = std::chrono::hours(1);

  /// The processes that share the work. Each must make the same call.
  std::shared_ptr<Communicator> communicator = single_process();
  /// How long what one process wrote may take to be seen by another.
  Duration storage_lag = std::chrono::seconds(90);

  /// Gives the checkpoint that a source stands for, if that may be the folder of a run.
  std::function<Path(const Path&)> find_source = {};

  /// Called once everything has been checked that can be beforehand. Until it has returned on every
  /// process, there is nothing to undo.
  std::function<void(const ConvertPlan&)> on_plan = {};
};

struct Conversion {
  std::int64_t tensors = 0;
  std::int64_t bytes = 0;  ///< After compression, if any was done. Known on the first process.
  std::int64_t files = 0;  ///< That hold data.
  std::vector<std::string> notes;  ///< All are on the first process.
};

/// Streams the checkpoint at `source`, of any format, to `destination`. After an error or a
/// cancellation the destination is as it was.
Conversion convert(Storage& storage, const Path& source, const Path& destination,
                   const ConvertOptions& options, Monitor& monitor);

}  // namespace shardkeep
