#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "codec/checksum.h"
#include "formats/pytorch/opcodes.h"
#include "shardkeep/value.h"
#include "shardkeep/view.h"
#include "tensor/tagged.h"

namespace shardkeep::pytorch {

/// Writes a pickle of protocol 2, as torch.save does. Each call but `finish` leaves one object on
/// the reader's stack, and a `Write` may leave any number.
class Pickler {
 public:
  using Write = std::function<void()>;

  Pickler();

  /// The inverse of to_value. Throws kUnsupported for what Python could not make again.
  void value(const Value& item);

  /// A dense tensor whose bytes are the archive's next storage, which the caller supplies.
  void tensor(DType dtype, const Dims& shape);

  /// Text that may well come again, and is then only referred to.
  void name(std::string_view text);

  void counts(const Dims& dims);
  void global(std::string_view module, std::string_view name);
  void tuple(const Write& write_items);
  void collect(Op empty, const Write& write_items, Op add_items);
  void call(std::string_view module, std::string_view name, const Write& write_arguments);
  void instance(std::string_view module, std::string_view name, const Write& write_state);

  Bytes finish();

  /// Of the tensors inside values, in order. They refer to those values.
  const std::vector<ByteSpan>& storages() const { return storages_; }

  /// The classes and functions that opaque objects name. Python imports and calls them.
  const std::vector<std::string>& foreign_names() const { return foreign_names_; }

 private:
  void put(Op op) { bytes_.push_back(static_cast<std::byte>(op)); }
  void put(ByteSpan bytes) { bytes_.insert(bytes_.end(), bytes.begin(), bytes.end()); }
  template <typename T>
  void put(Op op, T number);
  void memoized(std::string id, const Write& write);

  void values(std::span<const Value> items);
  void write(std::nullptr_t);
  void write(bool truth);
  void write(std::int64_t number);
  void write(const Value::BigInteger& number);
  void write(double number);
  void write(const std::string& text);
  void write(const Bytes& bytes);
  void write(const Value::List& list);
  void write(const Value::Tuple& items);
  void write(const Value::Map& map);
  void write(const Tagged& item);
  void write_pairs(const Value::Map& map);
  void write_numpy(const Tagged& item);
  void write_enum(std::span<const Value> fields);
  void write_instance(std::span<const Value> fields);
  void write_opaque(std::span<const Value> fields);

  Bytes bytes_;
  std::map<std::string, std::uint32_t> memo_;
  int tensors_ = 0;
  std::vector<ByteSpan> storages_;
  std::vector<std::string> foreign_names_;
};

}  // namespace shardkeep::pytorch
