#include "convert/float_arrays.h"

#include <algorithm>

#include "base/errors.h"
#include "formats/checkpoint_source.h"
#include "tensor/cast.h"
#include "tensor/tagged.h"

namespace shardkeep {
namespace {

bool has_float_array(const Value& value) {
  if (const auto tag = as_tagged(value); tag && (tag->name == "tensor" || tag->name == "ndarray")) {
    const InlineArray array = array_in(*tag);
    return can_cast(array.dtype) && volume(array.shape) > 1;
  }
  if (const Value::Map* map = mapping_in(value))
    return std::ranges::any_of(*map, has_float_array, &Value::Map::value_type::second);
  const auto* list = std::get_if<Value::List>(&value.variant());
  return list != nullptr && std::ranges::any_of(*list, has_float_array);
}

}  // namespace

std::optional<Value> value_with_float_arrays(Reader& reader, const Entry& entry) {
  Value value;
  const auto error = error_from([&] { value = read_value(reader, entry); });
  if (error || !has_float_array(value)) return std::nullopt;
  return value;
}

}  // namespace shardkeep
