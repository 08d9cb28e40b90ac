#include "tensor/tagged.h"

#include "base/errors.h"
#include "tensor/packing.h"

namespace shardkeep {
namespace {

constexpr std::string_view kPrefix = {"\0python:", 8};

}  // namespace

Value tagged(std::string_view name, Value::List fields) {
  const std::string tag = std::string(kPrefix).append(name);
  const auto bytes = std::as_bytes(std::span(tag));
  fields.insert(fields.begin(), Bytes(bytes.begin(), bytes.end()));
  return Value::Tuple{std::move(fields)};
}

std::optional<Tagged> as_tagged(const Value& value) {
  const auto* tuple = std::get_if<Value::Tuple>(&value.variant());
  if (tuple == nullptr || tuple->items.empty()) return {};
  const auto* first = std::get_if<Bytes>(&tuple->items[0].variant());
  if (first == nullptr) return {};
  const std::string_view tag(reinterpret_cast<const char*>(first->data()), first->size());
  if (!tag.starts_with(kPrefix)) return {};
  return Tagged{tag.substr(kPrefix.size()), std::span(tuple->items).subspan(1)};
}

Value tagged_array(std::string_view name, const InlineArray& array) {
  Value::List fields = {to_string(array.dtype),
                        Value::Tuple{{array.shape.begin(), array.shape.end()}}};
  fields.emplace_back(Bytes(array.bytes.begin(), array.bytes.end()));
  return tagged(name, std::move(fields));
}

InlineArray array_in(const Tagged& value) {
  if (value.fields.size() == 3) {
    Dims shape;
    for (const Value& length : items_of(value.fields[1]))
      shape.push_back(length.as<std::int64_t>());
    const auto dtype = parse_dtype(value.fields[0].as<std::string>());
    const auto* bytes = std::get_if<Bytes>(&value.fields[2].variant());
    if (dtype) check_tensor(*dtype, shape);
    if (dtype && bytes != nullptr && std::ssize(*bytes) == byte_size(*dtype, shape)) {
      return {*dtype, shape, *bytes};
    }
  }
  fail(ErrorCode::kCorrupt, "an array in it is malformed");
}

const Value::List& items_of(const Value& tuple) {
  const auto* found = std::get_if<Value::Tuple>(&tuple.variant());
  if (found == nullptr) {
    fail(ErrorCode::kMismatch, "{} is not a tuple", abbreviate(tuple.to_string()));
  }
  return found->items;
}

const Value::Map* mapping_in(const Value& value) {
  const auto tag = as_tagged(value);
  const bool wraps =
      tag && (tag->name == "OrderedDict" || tag->name == "Counter") && tag->fields.size() == 1;
  return std::get_if<Value::Map>(&(wraps ? tag->fields[0] : value).variant());
}

}  // namespace shardkeep
