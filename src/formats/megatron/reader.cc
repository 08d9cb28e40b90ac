#include "formats/megatron/reader.h"

#include <algorithm>
#include <bit>

#include "formats/damage.h"
#include "formats/megatron/stacking.h"
#include "formats/pytorch/walk.h"
#include "formats/rank_files.h"
#include "storage/files.h"

namespace shardkeep::megatron {
namespace {

using pytorch::Joiner;
using pytorch::Object;

/// Those in which two saves may differ, and the ranks of one never do.
constexpr std::array kTellingArguments = {"tensor_model_parallel_size",
                                          "pipeline_model_parallel_size",
                                          "expert_model_parallel_size",
                                          "num_layers",
                                          "hidden_size",
                                          "seed",
                                          "lr",
                                          "save",
                                          "consumed_train_samples"};

constexpr std::array kCommonItems = {"args", "checkpoint_version", "iteration",
                                     "num_floating_point_operations_so_far", "opt_param_scheduler"};

class LegacyStep {
 public:
  LegacyStep(Storage& storage, const Path& folder)
      : folder_(folder), joiner_(storage, folder, Format::kMegatronTorch) {
    for (const std::string& name : sorted_names(storage, folder)) {
      if (is_rank_folder_name(name) && storage.status(folder / name / kRankFileName))
        names_.insert(Path(name) / kRankFileName);
    }
    if (names_.empty())
      fail(ErrorCode::kCorrupt, "no folder in {} has a {}", quote(folder), kRankFileName);
  }

  Checkpoint open() && {
    const std::string first = *names_.begin();
    joiner_.read(first, Joiner::Keep::kPickle, [&](const Joiner::File& file) { add_common(file); });
    const RankGrid grid = parsing(folder_ / first, [&] { return RankGrid(*arguments_); });
    require_rank_files(folder_, names_, grid.size(),
                       [&](std::int64_t i) { return grid.name_of(i); });
    for (std::int64_t i = 0; i < grid.size(); ++i) {
      names_.erase(grid.name_of(i));
      joiner_.read(grid.name_of(i), Joiner::Keep::kTensors, [&](const Joiner::File& file) {
        check_same_save(file);
        add_models(file, grid.place_of(i));
      });
    }
    if (!names_.empty())
      refuse_mixture(folder_ / first, folder_ / *names_.begin(),
                     "their jobs had different layouts");
    parsing(folder_, [&] { place_as_torch_dist(std::move(tensors_), grid, *arguments_, joiner_); });
    return std::move(joiner_).finish(static_cast<int>(grid.size()));
  }

 private:
  void add_common(const Joiner::File& file) {
    const Object& root = file.root();
    arguments_ = root.find("args");
    if (arguments_ == nullptr)
      fail(ErrorCode::kUnsupported, "it has no 'args', which say how Megatron cut the model");
    const Object& version = root.get("checkpoint_version");
    has_old_qkv_ = version.kind == Object::Kind::kFloat ? std::bit_cast<double>(version.number) < 2
                                                        : version.number < 2;
    Value::Map common;
    for (const char* name : kCommonItems) {
      if (const Object* item = root.find(name)) common.emplace_back(name, file.value(*item));
    }
    joiner_.set(kCommonKey, Value::List{std::move(common)});
    if (root.find("optimizer") != nullptr || root.find("rng_state") != nullptr) {
      joiner_.note(
          "the optimizer and the random generators are left out, since this format keeps them by "
          "rank; Megatron loads the rest with --no-load-optim --no-load-rng");
    }
  }

  static void check_same_save(const Joiner::File& file) {
    file.agree_on("the iteration", file.root().get("iteration"));
    for (const char* name : kTellingArguments)
      file.agree_on(name, file.root().get("args").get(name));
  }

  void add_models(const Joiner::File& file, const GridPlace& place) {
    const Object& root = file.root();
    if (root.find("model0") == nullptr) return add_model(file, root.at("model"), place, 0);
    for (int chunk = 0; const Object* model = root.find(fmt::format("model{}", chunk)); ++chunk)
      add_model(file, *model, place, chunk);
  }

  void add_model(const Joiner::File& file, const Object& model, const GridPlace& place, int chunk) {
    const bool is_older = model.find("language_model") != nullptr;
    if (model.get("language_model").find("decoder") != nullptr)
      fail(ErrorCode::kUnsupported, "it is an encoder and a decoder from before Megatron-Core");
    walk(file.pickle(), {}, model, [&](const Key& key, const Object& object) {
      LocalTensor tensor = {
          LocalName(is_older ? from_older_name(key.to_string()) : key.to_string()),
          place,
          chunk,
          {}};
      if (tensor.name.rest.ends_with("_extra_state")) {
        if (tensor.name.rest.starts_with("output_layer.")) return;  // As torch_dist does.
        tensor.extra_state = file.value(object);
      } else if (is_empty(object) || is_copy_of_embedding(tensor)) {
        return;
      } else {
        const auto read = [&] { tensor.part = weight_in(file, key, object); };
        tensor.unreadable = pytorch::why_unreadable(key, read).value_or("");
      }
      tensors_.push_back(std::move(tensor));
    });
  }

  static bool is_empty(const Object& object) {
    return object.is_none() || (object.pairs() != nullptr && object.pairs()->empty());
  }

  /// The last stage keeps one, if they are tied.
  bool is_copy_of_embedding(const LocalTensor& tensor) const {
    return tensor.name.rest == "output_layer.weight" && tensor.place.pipeline > 0 &&
           arguments_->get("untie_embeddings_and_output_weights").number == 0;
  }

  pytorch::Part weight_in(const Joiner::File& file, const Key& key, const Object& object) const {
    if (!is_tensor(object))
      fail(ErrorCode::kUnsupported, "it is no plain tensor, but {}",
           abbreviate(quote(std::string(object.name()))));
    if (has_old_qkv_ && key.to_string().find("query_key_value") != std::string::npos)
      fail(ErrorCode::kUnsupported, "its rows are in the order of a checkpoint_version before 2");
    return file.part(object);
  }

  const Path folder_;
  Joiner joiner_;
  std::set<std::string> names_;
  const Object* arguments_ = nullptr;
  bool has_old_qkv_ = false;
  std::vector<LocalTensor> tensors_;
};

}  // namespace

Checkpoint open(Storage& storage, const Path& folder) { return LegacyStep(storage, folder).open(); }

}  // namespace shardkeep::megatron
