#pragma once

// Python's pickles as data. Nothing is imported, called or constructed: a call in a pickle becomes
// an Object that says what would have been called, and with what.

#include <cstdint>
#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "shardkeep/view.h"
#include "storage/storage.h"

namespace shardkeep::pytorch {

inline constexpr std::int64_t kMaxPickleBytes = 1 << 30;
inline constexpr std::int64_t kMaxPickleObjects = 1 << 25;

/// Objects may be shared, and may contain themselves. The accessors throw kCorrupt if an object is
/// not of the kind that they need.
struct Object {
  enum class Kind : std::uint8_t {
    kNone,
    kBool,        ///< `number` is 0 or 1.
    kInteger,     ///< `number`.
    kBigInteger,  ///< `text` is two's complement, least significant byte first.
    kFloat,       ///< `number` has its bits.
    kText,        ///< `text`, as for the next two.
    kBytes,
    kByteArray,
    kTuple,  ///< `items`, as for the next three.
    kList,
    kSet,
    kFrozenSet,
    kDict,        ///< `items` has keys and values in turn.
    kGlobal,      ///< A class or a function: `text` is "module.name", and `number` the dot's place.
    kCall,        ///< What a call returns: `items` has the Parts.
    kNew,         ///< Likewise, for a call of a class's __new__.
    kPersistent,  ///< Something outside the pickle: `items` has its id.
  };
  /// Those that a pickle never gives are None, or absent from the end.
  enum Part : std::uint8_t { kCallee, kArguments, kState, kAppended, kAssigned };

  using Items = std::vector<Object*>;

  bool is_instance() const { return kind == Kind::kCall || kind == Kind::kNew; }

  /// Of a global, or of an instance's callee; otherwise empty. Modules that Python and NumPy have
  /// renamed are as the pickle has them.
  std::string_view name() const;

  /// Of an instance, and None for anything else.
  const Object& part(Part which) const;
  const Object& argument(std::size_t position) const;

  /// Keys and values in turn, for a dict, an OrderedDict or a defaultdict; otherwise null.
  const Items* pairs() const;

  /// The value at a text key of a mapping, or an attribute or a slot of an instance. Null if there
  /// is none.
  const Object* find(std::string_view key) const;
  const Object& at(std::string_view key) const;

  /// Like `find`, but None if there is none.
  const Object& get(std::string_view key) const;
  bool is_none() const { return kind == Kind::kNone; }

  std::int64_t integer() const;
  std::string_view string() const;
  const Items& sequence() const;  ///< Of a tuple, a list or a torch.Size.
  Dims counts() const;            ///< Of such a sequence of at most kMaxAxes, none negative.

  Kind kind = Kind::kNone;
  std::int64_t number = 0;
  std::string_view text = {};
  Items items = {};
};

/// Calls `visit` with each key and value of a dict. None counts as an empty one.
void for_each_pair(const Object& dict,
                   const std::function<void(const Object&, const Object&)>& visit);

/// One pickle, of any protocol from 1 to 5.
class Pickle {
 public:
  /// Reads from `offset` to the pickle's end. Throws kCorrupt or kUnsupported.
  explicit Pickle(const ReadableFile& file, std::int64_t offset = 0);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Object& root() const { return *root_; }
  std::int64_t length() const { return length_; }

  /// The ids of all that it refers to outside itself.
  const std::vector<const Object*>& persistent_ids() const { return persistent_ids_; }

  /// About how many bytes it takes.
  std::int64_t memory() const { return std::ssize(objects_) * 100 + length_; }

 private:
  class Machine;

  std::deque<Object> objects_;
  std::deque<std::string> texts_;
  std::vector<const Object*> persistent_ids_;
  const Object* root_ = nullptr;
  std::int64_t length_ = 0;
};

}  // namespace shardkeep::pytorch
