#pragma once

// Megatron's arguments, as a checkpoint holds them and as a job is given them.

#include "convert/megatron/family.h"
#include "formats/checkpoint.h"

namespace shardkeep::megatron {

inline constexpr std::int64_t kMaxLayers = 1024;

/// An attribute of our own among the arguments: whether Hugging Face's names had their prefix.
inline constexpr const char* kHadPrefix = "hf_names_have_prefix";

/// What a checkpoint of Megatron's tells of its model. Where Megatron has several ways to say one
/// thing, the arguments have just one of them.
struct Training {
  /// Throws if the number of layers makes no sense.
  explicit Training(const Checkpoint& checkpoint);

  /// For what `family` says in terms of the arguments.
  Environment environment(const Family& family) const;

  Json arguments;  ///< Those that were saved, with null for None.
  std::vector<std::string> tensors;
  std::int64_t layers = 0;
};

/// The arguments that a model needs.
class Arguments {
 public:
  /// `facts` is for what `family` says in terms of the facts.
  Arguments(const Family& family, const Environment& facts);

  struct Difference {
    std::string name;
    Json trained;
    Json needed;
  };

  /// Those with which the model of `training` computes something else.
  std::vector<Difference> differences(const Training& training) const;

  /// Whether Megatron has one tensor for all the layers, and not one for each.
  bool stacks_layers() const;

  /// The common state of a checkpoint that has this model and has not been trained.
  Value common_state(bool had_prefix) const;

  /// The flags for those that --use-checkpoint-args leaves as they are.
  std::string further_flags() const;

 private:
  /// Those of `further_flags`.
  Json not_restored() const;

  const Family& family_;
  const std::int64_t layers_;
  Json stated_ = Json::object();   ///< By the family's statements, with its settings.
  Json usual_ = Json::object();    ///< With no flag.
  Json binding_ = Json::object();  ///< All that decide what the model computes.
};

}  // namespace shardkeep::megatron
