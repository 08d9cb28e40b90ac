#include "formats/deepspeed/reader.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/damage.h"
#include "formats/deepspeed/files.h"
#include "formats/deepspeed/partitions.h"
#include "storage/files.h"
#include "tensor/cast.h"

namespace shardkeep::deepspeed {
namespace {

using pytorch::FlatParts;
using pytorch::Joiner;
using pytorch::Object;
using pytorch::Part;

/// The items of a model file that say where the weights are.
constexpr auto kStructure =
    std::to_array<std::string_view>({"module", "buffer_names", "param_shapes", "shared_params",
                                     "frozen_param_shapes", "frozen_param_fragments"});

void refuse_model_parallelism(const Object& root) {
  const Object& layers = root.get("ds_autoep_layers");
  if (root.get("mp_world_size").number > 1 || !layers.items.empty()) {
    fail(ErrorCode::kUnsupported,
         "it is from a DeepSpeed job with tensor, pipeline or expert parallelism");
  }
}

class Step {
 public:
  Step(Storage& storage, const Path& folder)
      : folder_(folder), files_(storage, folder), joiner_(storage, folder, Format::kDeepSpeed) {}

  Checkpoint open() && {
    ranks_ = files_.ranks_named();
    files_.require_models(ranks_);
    joiner_.read(files_.model(0), Joiner::Keep::kPickle, [&](const Joiner::File& file) {
      add_model(file);
      add_frozen(file);
    });
    if (is_zero_) add_partitions();
    if (files_.is_model_partitioned()) {
      for (std::int64_t rank = 1; rank < ranks_; ++rank) {
        joiner_.read(files_.model(rank), Joiner::Keep::kTensors,
                     [&](const Joiner::File& file) { add_frozen(file); });
      }
    }
    parsing(folder_, [&] { place_untrained(); });
    return std::move(joiner_).finish(static_cast<int>(ranks_));
  }

 private:
  void add_model(const Joiner::File& file) {
    const Object& root = file.root();
    refuse_model_parallelism(root);
    const Object& shapes = root.get("param_shapes");
    is_zero_ = !shapes.is_none();
    if (!is_zero_ && files_.is_model_partitioned())
      fail(ErrorCode::kUnsupported, "it has no param_shapes, as in the first versions of stage 3");
    if (!is_zero_ && files_.has_optimizer())
      joiner_.note(
          "the optimizer's files are left out, since the model's does not say what they hold");
    const std::vector<const Object*> groups(shapes.items.begin(), shapes.items.end());
    std::int64_t count = 0;
    for (const Object* group : shapes.pairs() != nullptr ? std::vector{&shapes} : groups) {
      count += std::ssize(groups_.emplace_back(parameters_in(*group)));
      check_limit("parameters", count, file.pickle().length());  // A pickle can repeat its parts.
    }
    if (is_zero_ && !files_.has_optimizer())
      ranks_ = std::max(ranks_, root.get("dp_world_size").number);
    if (files_.is_model_partitioned()) frozen_ = parameters_in(root.get("frozen_param_shapes"));
    for (const Object* name : root.get("buffer_names").items) buffers_.emplace(name->string());
    if (const Object& shared = root.get("shared_params"); shared.pairs() != nullptr) {
      for_each_pair(shared, [&](const Object& alias, const Object& name) {
        aliases_.emplace(alias.string(), name.string());
      });
    }
    for_each_pair(root.at("module"), [&](const Object& key, const Object& item) {
      const std::string name(key.string());
      std::optional<Part> part;
      if (is_tensor(item)) pytorch::why_unreadable(name, [&] { part = file.part(item); });
      if (!part) return file.add(name, item);
      module_[name] = *part;
    });
    for_each_pair(root, [&](const Object& key, const Object& item) {
      if (item.is_none() || std::ranges::count(kStructure, key.string()) > 0) return;
      file.add(key.text == "optimizer" ? Key(key.text) : Key("deepspeed").child(key.text), item);
    });
  }

  void add_frozen(const Joiner::File& file) {
    for (const char* name : {"global_steps", "global_samples", "dp_world_size", "ds_version",
                             "param_shapes", "frozen_param_shapes"}) {
      file.agree_on(name, file.root().get(name));
    }
    std::map<std::string_view, const Object*> fragments;
    for_each_pair(
        file.root().get("frozen_param_fragments"),
        [&](const Object& name, const Object& item) { fragments[name.string()] = &item; });
    for (const Parameter& parameter : frozen_) {
      const auto found = fragments.find(parameter.name);
      FlatParts& share = fragments_[parameter.name].emplace_back();
      if (found != fragments.end()) share.append(file.part(*found->second));
    }
  }

  void add_partitions() {
    if (const auto error = error_from([&] { files_.require_optimizers(ranks_); })) {
      fail(error->code(), "{}; {}", *error,
           files_.is_model_partitioned()
               ? "the weights are in those"
               : fmt::format("without them, give {} for the weights as they were in training",
                             quote(files_.model(0))));
    }
    Partitions partitions(joiner_, std::move(groups_));
    std::int64_t stated = 0;
    for (std::int64_t rank = 0; rank < ranks_; ++rank) {
      joiner_.read(files_.optimizer(rank), Joiner::Keep::kTensors,
                   [&](const Joiner::File& file) { stated = partitions.add(file); });
    }
    files_.require_optimizers(stated);
    parsing(folder_, [&] {
      if (stated != ranks_)
        fail(ErrorCode::kCorrupt, "it has the files of {} ranks, which say {}", ranks_, stated);
      check_against_model(partitions.place_weights());
      partitions.place_optimizer();
    });
  }

  std::vector<double> sample(const Part& part, std::int64_t start, std::int64_t count) const {
    Part flat = part;
    flat.tensor.shape = {volume(part.tensor.shape)};
    flat.tensor = narrow(flat.tensor, {{start}, {count}});
    std::vector<double> numbers(count);
    cast(DType::kF64, reinterpret_cast<std::byte*>(numbers.data()), part.tensor.dtype,
         joiner_.sample(flat).data(), count);
    return numbers;
  }

  /// No file says which save it is from. But before stage 3 the model file has the weights too,
  /// rounded, so some of each rank's are compared with those.
  void check_against_model(const std::map<std::string, std::vector<Part>>& masters) const {
    constexpr std::int64_t kAtOnce = 64;
    constexpr std::int64_t kPerFile = 192;
    const auto is_plain = [](const Part& part) {
      return can_cast(part.tensor.dtype) && part.tensor.dtype != DType::kF64 &&
             part.tensor.strides.empty();
    };
    std::map<std::uint64_t, std::pair<std::int64_t, std::int64_t>> tallies;
    for (const auto& [name, parts] : masters) {
      const auto model = module_.find(name);
      if (model == module_.end() || !is_plain(model->second)) continue;
      const DType dtype = model->second.tensor.dtype;
      const double ulp = dtype == DType::kBF16 ? 0x1p-7 : dtype == DType::kF16 ? 0x1p-10 : 0;
      std::int64_t end = 0;
      for (const Part& part : parts) {
        const std::int64_t start = std::exchange(end, end + volume(part.tensor.shape));
        auto& [compared, different] = tallies[part.file];
        if (compared >= kPerFile || !is_plain(part)) continue;
        const std::int64_t count = std::min(end - start, kAtOnce);
        const std::vector<double> exact = sample(part, 0, count);
        const std::vector<double> rounded = sample(model->second, start, count);
        for (std::int64_t i = 0; i < count; ++i, ++compared)
          different += std::abs(exact[i] - rounded[i]) > ulp * std::max(std::abs(exact[i]), 0x1p-14)
                           ? 1
                           : 0;  // F16 has subnormals.
      }
    }
    // A trainer may clamp a few weights after a step.
    for (const auto& [file, tally] : tallies) {
      if (tally.first >= kAtOnce && 2 * tally.second > tally.first)
        joiner_.refuse_mixture(0, file, "their weights differ");
    }
  }

  /// Frozen weights, buffers, and the further names of tied weights.
  void place_untrained() {
    for (const Parameter& parameter : frozen_) {
      const std::vector<FlatParts>& shares = fragments_.at(parameter.name);
      for (std::int64_t rank = 0; rank < std::ssize(shares); ++rank) {
        if (shares[rank].size() == share_of(parameter, std::ssize(shares))) continue;
        fail(ErrorCode::kCorrupt, "{} lacks its share of the frozen {}", quote(files_.model(rank)),
             quote(parameter.name));
      }
      joiner_.place_flat(parameter.name, parameter.shape, join_shares(parameter, shares, 0));
    }
    // Older versions list no aliases, but a whole model shows them.
    std::map<Part, std::string> trained;
    for (const auto& [name, part] : module_) {
      if (joiner_.has(name) && volume(part.tensor.shape) > 0) trained.emplace(part, name);
    }
    for (const auto& [name, part] : module_) {
      if (joiner_.has(name)) continue;
      const auto alias = aliases_.find(name);
      const bool is_placeholder =
          files_.is_model_partitioned() && part.tensor.shape == Dims{0} && !buffers_.contains(name);
      if (trained.contains(part)) {
        joiner_.tie(name, trained.at(part));
      } else if (!is_placeholder) {
        joiner_.place_whole(name, part);
      } else if (alias != aliases_.end() && joiner_.has(alias->second)) {
        joiner_.tie(name, alias->second);
      } else if (alias == aliases_.end() || module_.contains(alias->second)) {
        // Otherwise it is tied to a frozen weight, and those were left out.
        joiner_.set_unreadable(name, "DeepSpeed saved only a placeholder for it");
      }
    }
  }

  const Path folder_;
  const StepFiles files_;
  Joiner joiner_;
  std::int64_t ranks_ = 1;
  bool is_zero_ = false;
  std::vector<std::vector<Parameter>> groups_;
  std::vector<Parameter> frozen_;
  std::map<std::string, std::vector<FlatParts>> fragments_;  ///< Of those, by rank.
  std::map<std::string, Part> module_;
  std::set<std::string> buffers_;
  std::map<std::string, std::string> aliases_;
};

}  // namespace

Checkpoint open(Storage& storage, const Path& path) {
  const auto step =
      has_name(storage, path, is_file_name) ? std::nullopt : tracked_step(storage, path);
  Checkpoint checkpoint = Step(storage, step.value_or(path)).open();
  if (step) {
    checkpoint.notes.insert(checkpoint.notes.begin(),
                            fmt::format("taking {}, which {} names", quote(*step), kTrackerName));
  }
  return checkpoint;
}

}  // namespace shardkeep::deepspeed
