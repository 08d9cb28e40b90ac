#include "codec/value_codec.h"

#include <bit>

#include "codec/envelope.h"
#include "value_generated.h"

namespace shardkeep {
namespace {

class NodeWriter {
 public:
  using Node = flatbuffers::Offset<fb::Node>;

  explicit NodeWriter(flatbuffers::FlatBufferBuilder& builder) : builder_(builder) {}

  Node write(const Value& value) {
    if (++depth_ > kMaxValueDepth) {
      fail(ErrorCode::kInvalidArgument, "it is nested over {} deep", kMaxValueDepth);
    }
    make_room(0);
    const Node node = std::visit(*this, value.variant());
    --depth_;
    return node;
  }

  Node operator()(std::nullptr_t) { return fb::CreateNode(builder_, fb::Kind::Null); }
  Node operator()(bool truth) { return fb::CreateNode(builder_, fb::Kind::Bool, truth ? 1 : 0); }
  Node operator()(std::int64_t number) {
    return fb::CreateNode(builder_, fb::Kind::Integer, number);
  }
  Node operator()(double number) {
    return fb::CreateNode(builder_, fb::Kind::Float, std::bit_cast<std::int64_t>(number));
  }
  Node operator()(const Value::BigInteger& number) {
    return leaf(fb::Kind::BigInteger, number.magnitude, number.negative ? 1 : 0);
  }
  Node operator()(const std::string& text) { return leaf(fb::Kind::Text, bytes_of(text)); }
  Node operator()(const Bytes& bytes) { return leaf(fb::Kind::Bytes, bytes); }
  Node operator()(const Value::List& list) { return sequence(fb::Kind::List, list); }
  Node operator()(const Value::Tuple& tuple) { return sequence(fb::Kind::Tuple, tuple.items); }
  Node operator()(const Value::Map& map) {
    std::vector<Node> items;
    for (const auto& [key, value] : map) {
      items.push_back(write(key));
      items.push_back(write(value));
    }
    return branch(fb::Kind::Map, items);
  }

 private:
  void make_room(std::size_t bytes) const {
    if (builder_.GetSize() + bytes > kMaxValueBytes) {
      fail(ErrorCode::kInvalidArgument, "it is over 1 GiB; store it as a tensor");
    }
  }
  Node leaf(fb::Kind kind, ByteSpan bytes, std::int64_t number = 0) {
    make_room(bytes.size());
    return fb::CreateNode(builder_, kind, number, store_bytes(builder_, bytes));
  }
  Node sequence(fb::Kind kind, const Value::List& values) {
    std::vector<Node> items;
    for (const Value& value : values) items.push_back(write(value));
    return branch(kind, items);
  }
  Node branch(fb::Kind kind, const std::vector<Node>& items) {
    return fb::CreateNode(builder_, kind, 0, 0, builder_.CreateVector(items));
  }

  flatbuffers::FlatBufferBuilder& builder_;
  int depth_ = 0;
};

/// `budget` is how many more bytes the leaves may hold: shared ones could otherwise multiply.
Value read_node(const fb::Node& node, int depth, std::size_t& budget) {
  check_limit("levels of nesting", depth, kMaxValueDepth);
  const ByteSpan bytes = load_bytes(node.bytes());
  if (bytes.size() > budget) fail(ErrorCode::kCorrupt, "it holds more than its own size");
  budget -= bytes.size();
  Value::List items;
  if (node.items() != nullptr) {
    for (const fb::Node* item : *node.items()) items.push_back(read_node(*item, depth + 1, budget));
  }
  switch (node.kind()) {
    case fb::Kind::Null:
      return nullptr;
    case fb::Kind::Bool:
      return node.number() != 0;
    case fb::Kind::Integer:
      return node.number();
    case fb::Kind::BigInteger:
      return Value::BigInteger{node.number() != 0, Bytes(bytes.begin(), bytes.end())};
    case fb::Kind::Float:
      return std::bit_cast<double>(node.number());
    case fb::Kind::Text:
      return text_of(bytes);
    case fb::Kind::Bytes:
      return Bytes(bytes.begin(), bytes.end());
    case fb::Kind::List:
      return items;
    case fb::Kind::Tuple:
      return Value::Tuple{std::move(items)};
    case fb::Kind::Map: {
      if (items.size() % 2 != 0) fail(ErrorCode::kCorrupt, "a map has a key with no value");
      Value::Map map;
      for (std::size_t i = 0; i < items.size(); i += 2) {
        map.emplace_back(std::move(items[i]), std::move(items[i + 1]));
      }
      return map;
    }
  }
  fail(ErrorCode::kCorrupt, "it has the unknown kind {}", static_cast<int>(node.kind()));
}

}  // namespace

Bytes encode_value(const Value& value) {
  flatbuffers::FlatBufferBuilder builder;
  const auto root = NodeWriter(builder).write(value);
  fb::FinishStoredValueBuffer(builder, fb::CreateStoredValue(builder, kFormatVersion, 0, root));
  check_limit("bytes in a value", builder.GetSize(), kMaxValueBytes);
  return finished_bytes(builder);
}

Value decode_value(const Bytes& bytes) {
  std::size_t budget = bytes.size();
  return read_node(*open_structure<fb::StoredValue>(bytes, fb::StoredValueIdentifier()).root(), 1,
                   budget);
}

}  // namespace shardkeep
