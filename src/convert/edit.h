#pragma once

// What a conversion changes on the way: which keys there are, their names and their dtypes.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/checkpoint.h"
#include "formats/hub/config.h"

namespace shardkeep {

/// For the dotted name of a key, as a whole. A star also matches dots.
bool glob_matches(const std::string& glob, const std::string& name);

/// Whether `glob`, as a filter, matches any of `entries`.
bool matches_a_key(const std::string& glob, const Entries& entries);

/// Whether `name` is like those of the scales of quantized weights.
bool is_scale(const std::string& name);

struct Rename {
  std::string pattern;      ///< A regular expression of ECMAScript.
  std::string replacement;  ///< \1 and $1 both stand for a group.
};

/// Reads "REGEX=TEXT". Throws kInvalidArgument.
Rename parse_rename(std::string_view text);

/// Reads a name such as "bf16" or "bfloat16". Throws kInvalidArgument unless can_cast holds.
DType parse_float_dtype(std::string_view text);

struct Edits {
  std::vector<std::string> include = {};  ///< Globs for the source's names,
  std::vector<std::string> exclude = {};  ///< as are these, which win.
  std::vector<Rename> renames = {};       ///< Each works on the result of the one before.
  std::optional<DType> dtype = {};
};

struct Edited {
  struct Origin {
    Key key;
    DType dtype = DType::kU8;
  };

  /// What `entry`, which is one of the edited ones, is in the source.
  Origin origin_of(const Entry& entry) const;

  std::map<Key, Origin> origins;  ///< Of those that changed.
  std::map<Key, Value> added;     ///< Values that a DCP destination has, and the source lacks.
  bool same_bytes = true;         ///< Whether every stored piece is still wanted, as it is.
  std::vector<std::string> notes;
};

/// Removes the entries that the filters of `edits` leave out, and returns how many. A tensor whose
/// twin is left out takes its place.
std::size_t drop_filtered(Entries& entries, const Edits& edits);

/// Throws kUnsupported if a tensor that cannot be read is among the entries.
void refuse_unreadable(const Checkpoint& checkpoint);

/// For a destination that cannot keep a copy of a key for each rank. A buffer then has the first
/// rank's. Throws kMismatch for any other tensor that differed and, if `values_matter`, for a
/// value.
void drop_rank_copies(Entries& entries, bool values_matter);

/// Changes the entries of `checkpoint`, whose runs go on referring to the source. Throws
/// kInvalidArgument if a glob or a rename matches nothing, or two keys get one name, and
/// kUnsupported if a tensor is left that cannot be read. `remake` may replace all that the filters
/// leave. `config` tells what a cast must spare.
Edited edit(Checkpoint& checkpoint, const Edits& edits, const hub::ModelConfig& config,
            const std::function<void()>& remake = {});

}  // namespace shardkeep
