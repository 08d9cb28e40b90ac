#include "convert/megatron/expression.h"

#include <algorithm>
#include <array>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

/// From those that bind least. "not" comes before its one operand.
constexpr auto kOperators = std::to_array<std::array<std::string_view, 7>>({
    {"or"},
    {"and"},
    {"not"},
    {"==", "!=", "<", "<=", ">", ">=", "in"},
    {"+", "-"},
    {"*", "/", "%"},
});

constexpr std::array kFunctions = {"each", "where", "len", "has"};
constexpr std::array kKeywords = {"and", "else", "if", "in", "not", "or", "when"};

class ExpressionParser {
 public:
  explicit ExpressionParser(Statement& statement) : statement_(statement) {}

  Expression choice() {
    Expression first = operation(0);
    if (!statement_.take("if")) return first;
    Expression test = operation(0);
    return apply("if", std::move(test), std::move(first),
                 statement_.take("else") ? choice() : Expression());
  }

 private:
  using Token = Statement::Kind;

  Expression operation(std::size_t level) {
    if (level == kOperators.size()) return indexed();
    const auto& operators = kOperators[level];
    if (operators[0] == "not")
      return statement_.take("not") ? apply("not", operation(level)) : operation(level + 1);
    Expression left = operation(level + 1);
    const auto take = [&](std::string_view sign) { return statement_.take(sign); };
    for (;;) {
      const auto* sign = std::ranges::find_if(operators, take);
      if (sign == operators.end()) return left;
      left = apply(*sign, std::move(left), operation(level + 1));
    }
  }

  Expression indexed() {
    Expression value = primary();
    while (statement_.take("[")) value = apply("[]", std::move(value), enclosed("]"));
    return value;
  }

  Expression primary() {
    if (statement_.take("(")) return enclosed(")");
    if (statement_.take("[")) return list();
    if (statement_.peek().kind == Token::kText)
      return constant(statement_.take(Token::kText, "some text"));
    if (statement_.peek().kind == Token::kNumber) {
      if (!Json::accept(statement_.peek().text)) statement_.refuse_next("a number");
      return constant(Json::parse(statement_.take(Token::kNumber, "a number")));
    }
    const auto is_next = [&](const char* word) { return statement_.is_next(word); };
    if (std::ranges::any_of(kKeywords, is_next)) statement_.refuse_next("a value");
    const std::string word = statement_.take(Token::kWord, "a value");
    if (word == "true" || word == "false" || word == "null") return constant(Json::parse(word));
    if (!statement_.take("(")) return Expression::named(word, statement_.where());
    if (std::ranges::find(kFunctions, word) == kFunctions.end())
      statement_.refuse(fmt::format("there is no function {}", abbreviate(quote(word))));
    return apply(word, enclosed(")"));
  }

  Expression list() {
    Expression items = apply("[,]");
    while (!statement_.take("]")) {
      if (!items.operands.empty()) statement_.expect(",");
      items.operands.push_back(choice());
    }
    return items;
  }

  Expression enclosed(std::string_view closer) {
    Expression inner = choice();
    statement_.expect(closer);
    return inner;
  }

  Expression constant(Json value) const {
    return {.constant = std::move(value), .where = statement_.where()};
  }

  template <typename... Operands>
  Expression apply(std::string_view operation, Operands... operands) const {
    Expression made = {Expression::Kind::kOperation, std::string(operation)};
    made.where = statement_.where();
    (made.operands.push_back(std::move(operands)), ...);
    return made;
  }

  Statement& statement_;
};

}  // namespace

Expression parse_expression(Statement& statement) { return ExpressionParser(statement).choice(); }

std::string describe(const Expression& expression) {
  if (expression.kind == Expression::Kind::kName) return expression.text;
  return fmt::format("the value in {}", expression.where);
}

}  // namespace shardkeep::megatron
