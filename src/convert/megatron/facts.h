#pragma once

// What a map must know of a model, beyond the shapes of its tensors.

#include "convert/megatron/arguments.h"
#include "convert/megatron/map_file.h"

namespace shardkeep::megatron {

/// They have the names that a Hugging Face configuration gives them.
class Facts {
 public:
  /// `config` may be empty, or have just some facts, which then overrule those of any `training`.
  /// With no `family`, it takes a built-in one, and throws if none fits.
  Facts(SharedFamily family, std::optional<Training> training, ByteSpan config);

  const Family& family() const { return *family_; }
  const std::optional<Training>& training() const { return training_; }
  const Environment& environment() const { return environment_; }
  Arguments arguments() const { return {*family_, environment_}; }

  /// Whether `config` was a whole configuration, and not just some facts.
  bool has_whole_config() const { return has_whole_config_; }

  /// Throws kInvalidArgument, asking for a fact by name, if nothing says it.
  std::int64_t count(const Expression& expression, std::optional<std::int64_t> layer = {}) const;
  std::optional<std::int64_t> known_count(const Expression& expression,
                                          std::optional<std::int64_t> layer = {}) const;

  const Expression& experts() const { return family_->arguments.at("num_experts").value; }
  bool is(const char* name) const { return is_true(environment_.value_of(name)); }

  /// What `config` or the arguments say, whatever `set_tied` was given.
  std::optional<bool> says_tied() const { return says_tied_; }
  void set_tied(bool is_tied);

  /// Throws if the model would compute something else on one side than on the other.
  void check_model() const;

  /// Throws as `count` does, for all that a whole configuration must have.
  void check_complete() const;

  /// Where `config` overrules the arguments.
  std::vector<std::string> notes() const;

  /// A whole one. `tokens` has the ids of those that are known, by the names of their facts.
  Bytes make_config(DType dtype, const Json& tokens) const;

 private:
  void check_arguments() const;
  void check_needs(const std::vector<std::string>& unknown) const;

  SharedFamily family_;
  std::optional<Training> training_;
  Json given_;
  bool has_whole_config_ = false;
  Environment trained_;  ///< By the arguments alone.
  Environment environment_;
  std::optional<bool> says_tied_;
};

}  // namespace shardkeep::megatron
