#pragma once

// A Python type that the grammar of values lacks is a tuple that starts with a tag.
// format/value.fbs lists the tags.

#include <optional>
#include <span>
#include <string_view>

#include "shardkeep/value.h"
#include "shardkeep/view.h"

namespace shardkeep {

/// It refers to the Value that it came from.
struct Tagged {
  std::string_view name;
  std::span<const Value> fields;
};

Value tagged(std::string_view name, Value::List fields);
std::optional<Tagged> as_tagged(const Value& value);

/// A tensor, a NumPy array or a NumPy scalar inside a value. It refers to that.
struct InlineArray {
  DType dtype = DType::kU8;
  Dims shape;
  std::span<const std::byte> bytes;  ///< Dense and row-major.
};

/// `name` is "tensor", "ndarray" or "scalar".
Value tagged_array(std::string_view name, const InlineArray& array);

/// Throws unless the fields are those of such an array.
InlineArray array_in(const Tagged& value);

/// The items of a tuple. Throws kMismatch for anything else.
const Value::List& items_of(const Value& tuple);

/// The items of a dict of any Python class, or null.
const Value::Map* mapping_in(const Value& value);

}  // namespace shardkeep
