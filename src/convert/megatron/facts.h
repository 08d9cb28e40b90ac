#pragma once

// What a map must know of a model, beyond the shapes of its tensors.

#include <memory>

#include "convert/megatron/names.h"
#include "formats/checkpoint.h"
#include "formats/hub/json.h"

namespace shardkeep::megatron {

/// They have the names that a Hugging Face configuration gives them.
class Facts {
 public:
  /// From the arguments that Megatron saved in `checkpoint`, if any, and from `config`, which wins
  /// and may be empty. Throws if they describe a model that no family is, or disagree on its heads
  /// or, if `config` is whole, on what it computes.
  Facts(const Checkpoint& checkpoint, ByteSpan config);

  /// These throw kInvalidArgument, asking for the fact by name, if nothing says it.
  const Family& family() const;
  std::int64_t count(const char* name) const;

  std::optional<std::int64_t> known_count(const char* name) const;
  std::optional<bool> ties_embeddings() const;

  /// By the saved arguments alone.
  bool was_trained_untied() const { return was_trained_untied_; }

  /// Where `config` overrules the saved arguments.
  const std::vector<std::string>& notes() const { return notes_; }

  /// Whether `config` was a whole configuration, and not just some facts.
  bool has_whole_config() const { return has_whole_config_; }

  /// A whole one. Throws as `count` does, for all that is missing.
  Bytes make_config(bool ties_embeddings, DType dtype) const;

 private:
  std::shared_ptr<hub::Json> facts_;
  std::vector<std::string> notes_;
  bool has_whole_config_ = false;
  bool was_trained_untied_ = false;
  bool had_tokenizer_ = false;
};

}  // namespace shardkeep::megatron
