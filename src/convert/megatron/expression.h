#pragma once

// The values and tests of a map file. families/decoder.map describes them.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "convert/megatron/statement.h"
#include "formats/hub/json.h"

namespace shardkeep::megatron {

using hub::Json;

struct Expression {
  enum class Kind : std::uint8_t { kConstant, kName, kOperation };

  static Expression named(std::string name, std::string where = {}) {
    return {Kind::kName, std::move(name), {}, {}, std::move(where)};
  }

  Kind kind = Kind::kConstant;
  std::string text = {};  ///< The name, or the operator or function. A list is "[,]".
  Json constant = {};
  std::vector<Expression> operands = {};
  std::string where = {};  ///< The file and the line.
};

/// Takes the longest expression that comes next. Throws kInvalidArgument.
Expression parse_expression(Statement& statement);

/// For a message: its name, or else where it is.
std::string describe(const Expression& expression);

}  // namespace shardkeep::megatron
