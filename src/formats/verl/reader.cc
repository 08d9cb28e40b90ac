#include "formats/verl/reader.h"

#include <algorithm>
#include <regex>

#include "base/errors.h"
#include "formats/pytorch/joiner.h"
#include "formats/pytorch/sharded_tensors.h"
#include "formats/pytorch/walk.h"
#include "formats/rank_files.h"
#include "storage/files.h"

namespace shardkeep::verl {
namespace {

using pytorch::Joiner;
using pytorch::Object;
using pytorch::Part;

/// Its groups are what the file holds, the number of ranks and the rank.
const std::regex& file_pattern() {
  static const std::regex pattern(
      R"((model|optim|extra_state)_world_size_([1-9]\d{0,6})_rank_(\d{1,7})\.pt)");
  return pattern;
}

class Role {
 public:
  Role(Storage& storage, const Path& folder)
      : folder_(folder), joiner_(storage, folder, Format::kVerl) {
    std::string first;
    for (const std::string& name : sorted_names(storage, folder)) {
      std::smatch parts;
      if (!std::regex_match(name, parts, file_pattern())) continue;
      if (first.empty()) std::tie(first, ranks_) = std::pair(name, std::stoi(parts[2]));
      if (std::stoi(parts[2]) != ranks_)
        refuse_mixture(folder / first, folder / name, "their jobs had different sizes");
      names_[parts[1]].insert(name);
    }
  }

  Checkpoint open() && {
    read_all("model", [&](const Joiner::File& file, int /*rank*/) { add_state(file, {}); });
    const Key optimizer = "optimizer";
    if (names_.contains("optim"))
      read_all("optim",
               [&](const Joiner::File& file, int /*rank*/) { add_state(file, optimizer); });
    if (has_flat_optimizer_) {
      joiner_.forget(optimizer);
      joiner_.note(
          "the optimizer is left out, since its state does not say where in the weights it "
          "belongs");
    }
    if (names_.contains("extra_state")) {
      read_all("extra_state", [&](const Joiner::File& file, int rank) {
        file.agree_on("the scheduler's step", file.root().get("lr_scheduler").get("last_epoch"));
        joiner_.set(Key("extra_state").child(rank), file.value(file.root()));
      });
    }
    return std::move(joiner_).finish(ranks_);
  }

 private:
  void read_all(const std::string& kind, const std::function<void(const Joiner::File&, int)>& use) {
    const auto name_of = [&](std::int64_t rank) {
      return fmt::format("{}_world_size_{}_rank_{}.pt", kind, ranks_, rank);
    };
    require_rank_files(folder_, names_[kind], ranks_, name_of);
    for (int rank = 0; rank < ranks_; ++rank) {
      joiner_.read(name_of(rank), Joiner::Keep::kTensors,
                   [&](const Joiner::File& file) { use(file, rank); });
    }
  }

  void add_state(const Joiner::File& file, const Key& top) {
    const bool is_optimizer = top != Key();
    bool has_compared_step = false;
    Value::List keys;
    walk(file.pickle(), top, file.root(), [&](const Key& key, const Object& object) {
      keys.emplace_back(key.to_string());
      if (!is_tensor(object)) {
        const Value value = file.value(object);
        joiner_.agree_on(file.id, quote(key), value);
        return joiner_.set(key, value);
      }
      const auto why = pytorch::why_unreadable(key, [&] {
        if (const auto local = read_local_shards(object)) return add_shards(file, key, *local);
        const Part part = file.part(object);
        const bool is_scalar = part.tensor.shape.empty();
        // FSDP1 gives each rank's optimizer a range of a flat parameter.
        has_flat_optimizer_ = has_flat_optimizer_ || (is_optimizer && !is_scalar);
        if (is_optimizer && !is_scalar) return;
        if (is_optimizer && key.steps().back().text == "step" &&
            !std::exchange(has_compared_step, true))
          joiner_.agree_on(file.id, quote(key), joiner_.sample(part));
        joiner_.place_whole(key, part);
      });
      if (why) joiner_.set_unreadable(key, *why);
    });
    if (!is_optimizer) joiner_.agree_on(file.id, "their keys", keys);
  }

  void add_shards(const Joiner::File& file, const Key& key, const pytorch::LocalShards& local) {
    for (const auto& [box, tensor] : local.shards) {
      Part part = file.part(*tensor);
      if (box.empty()) part.tensor.shape = box.extent;  // Its own may be just [0].
      if (part.tensor.shape != box.extent) {
        fail(ErrorCode::kCorrupt, "its shard has the shape {}, but its place is {}",
             to_string(part.tensor.shape), to_string(box.extent));
      }
      joiner_.place(key, local.global_shape, box.offset, part);
    }
  }

  const Path folder_;
  Joiner joiner_;
  int ranks_ = 1;
  std::map<std::string, std::set<std::string>> names_;  ///< By what they hold.
  bool has_flat_optimizer_ = false;
};

}  // namespace

bool is_model_file_name(const std::string& name) {
  return name.starts_with("model_") && std::regex_match(name, file_pattern());
}

Checkpoint open(Storage& storage, const Path& folder) { return Role(storage, folder).open(); }

}  // namespace shardkeep::verl
