#include "convert/megatron/statement.h"

#include <algorithm>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

/// It also bounds how deep an expression is nested.
constexpr std::size_t kMaxTokens = 200;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool is_letter(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || letter == '_';
}

class Splitter {
 public:
  explicit Splitter(const std::string& file) : file_(file) {}

  std::vector<Statement> split(std::string_view text) {
    if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
    if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff") ||
        text.find('\0') != text.npos) {
      fail(ErrorCode::kInvalidArgument, "{} is in UTF-16, or is no text; save it as UTF-8", file_);
    }
    while (!text.empty()) {
      const std::size_t end = std::min(text.find_first_of("\r\n"), text.size());
      add_line(text.substr(0, end));
      text.remove_prefix(end);
      text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
    }
    if (!tokens_.empty()) refuse(first_line_, "a bracket is never closed");
    return std::move(statements_);
  }

 private:
  using Kind = Statement::Kind;

  void add_line(std::string_view line) {
    ++line_;
    if (tokens_.empty()) first_line_ = line_;
    while (!line.empty() && line[0] != '#') {
      line.remove_prefix(line[0] == ' ' || line[0] == '\t' ? 1 : add_token(line));
      if (tokens_.size() > kMaxTokens)
        refuse(first_line_, "the statement is too long, or a bracket is never closed");
    }
    if (open_brackets_ > 0 || tokens_.empty()) return;
    statements_.emplace_back(where(first_line_), std::exchange(tokens_, {}));
    open_brackets_ = 0;
  }

  /// Returns how much of `rest` it takes.
  std::size_t add_token(std::string_view rest) {
    if (rest[0] == '"') {
      const std::size_t end = rest.find('"', 1);
      if (end == rest.npos) refuse(line_, "a quote is never closed");
      const std::string_view text = rest.substr(1, end - 1);
      if (text.size() > 1024) refuse(line_, "text in quotes may have at most 1024 bytes");
      if (printable(text) != text) refuse(line_, "text in quotes must be printable UTF-8");
      tokens_.push_back({Kind::kText, std::string(text)});
      return end + 1;
    }
    std::size_t size = 1;
    Kind kind = Kind::kSign;
    if (is_letter(rest[0]) || is_digit(rest[0])) {
      kind = is_digit(rest[0]) ? Kind::kNumber : Kind::kWord;
      const auto goes_on = [&](char letter) {
        const bool is_exponents_sign =
            kind == Kind::kNumber && rest[size - 1] == 'e' && (letter == '-' || letter == '+');
        return is_letter(letter) || is_digit(letter) || is_exponents_sign || letter == '.' ||
               letter == '{' || letter == '}';
      };
      while (size < rest.size() && goes_on(rest[size])) ++size;
    } else if (std::string_view("=!<>").find(rest[0]) != rest.npos) {
      if (rest.substr(1).starts_with('=')) size = 2;
    } else if (rest[0] == '(' || rest[0] == '[') {
      ++open_brackets_;
    } else if (rest[0] == ')' || rest[0] == ']') {
      --open_brackets_;
    } else if (std::string_view("+-*/%,").find(rest[0]) == rest.npos) {
      refuse(line_, fmt::format("only a comment or double quotes can hold the sign that starts {}",
                                abbreviate(quote(std::string(rest)))));
    }
    tokens_.push_back({kind, std::string(rest.substr(0, size))});
    return size;
  }

  std::string where(std::int64_t line) const { return fmt::format("{}, line {}", file_, line); }

  [[noreturn]] void refuse(std::int64_t line, std::string_view cause) const {
    Statement(where(line), {}).refuse(cause);
  }

  const std::string& file_;
  std::vector<Statement> statements_;
  std::vector<Statement::Token> tokens_;  ///< Of the statement that is not yet complete.
  std::int64_t line_ = 0;
  std::int64_t first_line_ = 0;
  int open_brackets_ = 0;
};

}  // namespace

Statement::Statement(std::string where, std::vector<Token> tokens)
    : where_(std::move(where)), tokens_(std::move(tokens)) {
  tokens_.emplace_back();
}

bool Statement::is_next(std::string_view text) const {
  return (peek().kind == Kind::kWord || peek().kind == Kind::kSign) && peek().text == text;
}

bool Statement::take(std::string_view text) {
  if (!is_next(text)) return false;
  ++next_;
  return true;
}

void Statement::expect(std::string_view text) {
  if (!take(text)) refuse_next(quote(std::string(text)));
}

void Statement::expect_end() const {
  if (!at_end()) refuse_next("the end of the line");
}

std::string Statement::take(Kind kind, std::string_view what) {
  if (peek().kind != kind || peek().text.empty()) refuse_next(what);
  return tokens_[next_++].text;
}

std::string Statement::take_name(std::string_view what) {
  return take(peek().kind == Kind::kText ? Kind::kText : Kind::kWord, what);
}

void Statement::refuse(std::string_view cause) const {
  fail(ErrorCode::kInvalidArgument, "{}: {}", where_, cause);
}

void Statement::refuse_next(std::string_view expected) const {
  refuse(fmt::format("expected {}, but found {}", expected,
                     at_end() ? "the end of the line" : abbreviate(quote(peek().text))));
}

std::vector<Statement> split_statements(std::string_view text, const std::string& file) {
  return Splitter(file).split(text);
}

}  // namespace shardkeep::megatron
