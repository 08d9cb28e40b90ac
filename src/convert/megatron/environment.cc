#include "convert/megatron/environment.h"

#include <algorithm>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

constexpr int kMaxSteps = 1 << 17;
constexpr int kMaxDepth = 100;
constexpr std::int64_t kMaxOperand = 1LL << 31;  ///< So that no result overflows.

const Json* find_dotted(const Json& object, std::string_view name) {
  const std::size_t dot = name.find('.');
  const auto found = object.find(name.substr(0, dot));
  if (found == object.end()) return nullptr;
  return dot == name.npos ? &*found : find_dotted(*found, name.substr(dot + 1));
}

const Expression* find_definition(const Definitions* definitions, const std::string& name) {
  if (definitions == nullptr) return nullptr;
  const auto found = definitions->find(name);
  return found != definitions->end() ? &found->second : nullptr;
}

class Evaluator {
 public:
  Evaluator(const Environment& environment, std::optional<std::int64_t> layer)
      : environment_(environment), layer_(layer) {}

  Json evaluate(const Expression& expression) {
    if (++steps_ > kMaxSteps || ++depth_ > kMaxDepth)
      refuse(expression, "it is defined by itself, or takes too long to work out");
    Json value = expression.kind == Expression::Kind::kConstant ? expression.constant
                 : expression.kind == Expression::Kind::kName   ? look_up(expression)
                                                                : operate(expression);
    --depth_;
    return value;
  }

  std::vector<std::string> unknown;

 private:
  Json look_up(const Expression& expression) {
    const std::string& name = expression.text;
    if (name == "layer") {
      if (!layer_) refuse(expression, "it needs a layer; put it in each() or where()");
      return *layer_;
    }
    if (const Expression* let = find_definition(environment_.lets, name)) return evaluate(*let);
    const Json* given = find_dotted(environment_.values, name);
    const Expression* usual = find_definition(environment_.defaults, name);
    Json value = given != nullptr ? *given : usual != nullptr ? evaluate(*usual) : Json();
    if (hub::is_not_finite(value))
      fail(ErrorCode::kInvalidArgument, "its {} is {}", name, value.get<std::string>());
    if (value.is_null() && std::ranges::count(unknown, name) == 0) unknown.push_back(name);
    return value;
  }

  Json operate(const Expression& expression) {
    const std::string& sign = expression.text;
    const auto operand = [&](std::size_t index) { return evaluate(expression.operands[index]); };
    if (sign == "[,]" || sign == "each" || sign == "where") return make_list(expression);
    Json left = operand(0);
    if (sign == "if") return operand(is_true(left) ? 1 : 2);
    if (sign == "and") return is_true(left) ? operand(1) : left;
    if (sign == "or") return is_true(left) ? left : operand(1);
    if (sign == "not") return !is_true(left);
    if (sign == "len") return left.is_structured() ? Json(std::ssize(left)) : Json();
    if (sign == "has") {
      if (!left.is_string()) refuse(expression, "has() needs text");
      return std::ranges::any_of(environment_.tensors, [&](const std::string& name) {
        return name.ends_with(left.get_ref<const std::string&>());
      });
    }
    const Json right = operand(1);
    if (sign == "==") return left == right;
    if (sign == "!=") return left != right;
    if (sign == "in") {
      if (left.is_string() && right.is_string())
        return right.get<std::string>().find(left.get<std::string>()) != std::string::npos;
      return right.is_array() && std::find(right.begin(), right.end(), left) != right.end();
    }
    if (left.is_null() || right.is_null()) return {};
    if (sign == "[]") {
      const std::int64_t index = integer(expression, right);
      if (!left.is_array() || index < 0 || index >= std::ssize(left))
        refuse(expression, fmt::format("{} has no item {}", shown(left), index));
      return left[index];
    }
    return sign[0] == '<' || sign[0] == '>'
               ? Json(compare(expression, left, right))
               : Json(calculate(expression, integer(expression, left), integer(expression, right)));
  }

  Json make_list(const Expression& expression) {
    Json list = Json::array();
    const auto item = [&](const Expression& operand) {
      Json value = evaluate(operand);
      if (value.is_structured()) refuse(expression, "a list can hold only single values");
      return value;
    };
    if (expression.text == "[,]") {
      for (const Expression& operand : expression.operands) list.push_back(item(operand));
      return list;
    }
    const auto outer_layer = layer_;
    for (std::int64_t layer = 0; layer < environment_.layers; ++layer) {
      layer_ = layer;
      if (expression.text == "each") {
        list.push_back(item(expression.operands[0]));
      } else if (is_true(evaluate(expression.operands[0]))) {
        list.push_back(layer);
      }
    }
    layer_ = outer_layer;
    return list;
  }

  static bool compare(const Expression& expression, const Json& left, const Json& right) {
    if (!left.is_number() || !right.is_number())
      refuse(expression, fmt::format("{} cannot be compared with {}", shown(left), shown(right)));
    if (left == right) return expression.text.ends_with('=');
    return (left.get<double>() < right.get<double>()) == (expression.text[0] == '<');
  }

  static std::int64_t calculate(const Expression& expression, std::int64_t a, std::int64_t b) {
    const char sign = expression.text[0];
    if (sign == '+') return a + b;
    if (sign == '-') return a - b;
    if (sign == '*') return a * b;
    if (b == 0) refuse(expression, "it divides by zero");
    return sign == '/' ? a / b : a % b;
  }

  static std::int64_t integer(const Expression& expression, const Json& value) {
    if (!value.is_number_integer() || std::abs(value.get<double>()) > kMaxOperand)
      refuse(expression, fmt::format("{} is no integer of 32 bits", shown(value)));
    return value.get<std::int64_t>();
  }

  [[noreturn]] static void refuse(const Expression& expression, std::string_view cause) {
    Statement(expression.where, {}).refuse(cause);
  }

  const Environment& environment_;
  std::optional<std::int64_t> layer_;
  int steps_ = 0;
  int depth_ = 0;
};

}  // namespace

bool is_true(const Json& value) {
  if (value.is_string()) return !value.get_ref<const std::string&>().empty();
  return !value.empty() && value != false && value != 0;
}

std::string shown(const Json& value) {
  return abbreviate(printable(value.dump(-1, ' ', false, Json::error_handler_t::replace)));
}

Environment::Result Environment::evaluate(const Expression& expression,
                                          std::optional<std::int64_t> layer) const {
  Evaluator evaluator(*this, layer);
  Json value = evaluator.evaluate(expression);
  return {std::move(value), std::move(evaluator.unknown)};
}

}  // namespace shardkeep::megatron
