#pragma once

// The tensors that one model has, and where a source holds them.

#include "convert/megatron/facts.h"
#include "convert/splice.h"

namespace shardkeep::megatron {

/// A weight or a bias of Megatron's, in one layer.
struct Slot {
  enum class Role : std::uint8_t { kWeight, kBias, kZeroBias };

  /// `name` is one of those of `tensor`.
  std::string megatron_name(const std::string& name, bool is_stacked) const;

  bool has_experts() const { return tensor->scope == Scope::kExpert; }

  const Tensor* tensor = nullptr;
  std::optional<std::int64_t> layer;
  Role role = Role::kWeight;
  std::vector<const Form*> forms;  ///< Those that apply. There is at least one.
};

/// A bias comes after its weight.
std::vector<Slot> slots_of(const Facts& facts);

/// The slot of a weight outside the layers, even if the model does not have it.
std::optional<Slot> slot_named(const Facts& facts, std::string_view name);

/// Hugging Face's names.
struct HubNames {
  std::string of(const Slot& slot, const Form& form, std::size_t part, std::int64_t expert) const;
  std::string first_of(const Slot& slot) const { return of(slot, *slot.forms[0], 0, 0); }

  /// `name` with the family's prefix only if the names have it.
  std::string fit(std::string name) const;

  const Family& family;
  bool has_prefix = true;
};

/// A fused tensor is `groups` times these rows of each of its parts.
struct Fusion {
  /// `rows` are those of the `part`, or else of the whole. Throws kMismatch if they cannot be.
  Fusion(const Slot& slot, const Facts& facts, std::int64_t rows, std::optional<std::size_t> part);

  std::int64_t rows_of(std::size_t part) const { return groups * shares[part]; }
  std::int64_t rows() const;

  /// The boxes of `hub` that have the rows of `part`, and where they are in `fused`. If `form` is
  /// interleaved, they are as if `hub` had nothing but that part.
  std::vector<BoxMap> runs(const Form& form, std::size_t part, Splicer::Rows hub,
                           Splicer::Rows fused) const;

  std::int64_t groups = 1;
  Dims shares;
};

/// The tensors of a source that belong to its model, by name.
class Weights {
 public:
  explicit Weights(const Entries& entries);

  const Entry* find(const std::string& name) const;
  bool any_starts_with(std::string_view start) const;

  /// Like `find`, and counts it as mapped. Throws kUnsupported if it is quantized.
  const Entry* take(const std::string& name);

  /// Throws kUnsupported for the first that was not taken. `layers` is what their names start with.
  void check_all_taken(const Facts& facts, std::string_view layers) const;

 private:
  std::map<std::string, const Entry*, std::less<>> entries_;
  std::set<const Entry*> taken_;
};

/// Throws kMismatch unless `entry` is a vector or a matrix after so many axes.
void check_axes(const Entry& entry, std::size_t stacked);

/// Splicer::finish, with a message that speaks of the model.
void finish_model(Splicer& splicer);

}  // namespace shardkeep::megatron
