#pragma once

#include <functional>
#include <map>
#include <optional>

#include "convert/megatron/expression.h"

namespace shardkeep::megatron {

using Definitions = std::map<std::string, Expression, std::less<>>;

/// Whether Python would take it for true.
bool is_true(const Json& value);

/// A value as messages show it.
std::string shown(const Json& value);

/// What the names in an Expression stand for.
struct Environment {
  struct Result {
    Json value;
    std::vector<std::string> unknown = {};  ///< The names that it met, and that were null.
  };

  /// Throws kInvalidArgument, naming the line, for an operation on the wrong kind of value.
  Result evaluate(const Expression& expression, std::optional<std::int64_t> layer = {}) const;

  Json value_of(const Expression& expression) const { return evaluate(expression).value; }
  Json value_of(const std::string& name) const { return value_of(Expression::named(name)); }
  bool holds(const Expression& test, std::optional<std::int64_t> layer = {}) const {
    return is_true(evaluate(test, layer).value);
  }

  // A name is looked for in these three, in turn.
  const Definitions* lets = nullptr;
  Json values = Json::object();  ///< A dot in a name leads into an object.
  const Definitions* defaults = nullptr;

  std::int64_t layers = 0;
  std::vector<std::string> tensors = {};  ///< Their names.
};

}  // namespace shardkeep::megatron
