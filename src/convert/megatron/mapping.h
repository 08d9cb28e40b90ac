#pragma once

// What --map does in a conversion.

#include <memory>

#include "convert/companions.h"

namespace shardkeep::megatron {

class Facts;
struct Family;

class Mapping {
 public:
  /// Learns what the model is, and throws if it is not whole or cannot be mapped. That comes before
  /// the filters, which may leave out the value that has the facts. It keeps the references.
  Mapping(Storage& storage, Checkpoint& checkpoint, Companions& companions,
          const ConvertOptions& options);
  ~Mapping();

  const Family& family() const;

  /// Gives the checkpoint the other side's tensors, and the companions a configuration for them.
  void apply(std::vector<std::string>& notes, Monitor& monitor);

 private:
  void settle_megatrons_head();
  void settle_hubs_head(std::vector<std::string>& notes, Monitor& monitor);
  void check_whole() const;
  void to_hub(std::vector<std::string>& notes);
  void to_megatron(std::vector<std::string>& notes, Monitor& monitor);

  Checkpoint& checkpoint_;
  Companions& companions_;
  const ConvertOptions& options_;
  std::unique_ptr<Facts> facts_;
  bool is_megatrons_ = false;
  bool has_prefix_ = true;  ///< Whether Hugging Face's names have the family's prefix.
};

}  // namespace shardkeep::megatron
