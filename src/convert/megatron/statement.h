#pragma once

// The words of a map file. families/decoder.map describes its form.

#include <string>
#include <string_view>
#include <vector>

namespace shardkeep::megatron {

/// The tokens of one statement, which are taken in turn.
class Statement {
 public:
  enum class Kind : std::uint8_t { kEnd, kWord, kNumber, kText, kSign };

  struct Token {
    Kind kind = Kind::kEnd;
    std::string text;  ///< Without the quotes of a kText.
  };

  Statement(std::string where, std::vector<Token> tokens);

  /// The file and the line, as a message names them.
  const std::string& where() const { return where_; }

  const Token& peek() const { return tokens_[next_]; }
  bool at_end() const { return peek().kind == Kind::kEnd; }

  /// Whether the next token is this word or sign.
  bool is_next(std::string_view text) const;

  /// Takes the next token if it is this word or sign.
  bool take(std::string_view text);

  // These throw kInvalidArgument if something else comes.
  void expect(std::string_view text);
  void expect_end() const;
  std::string take(Kind kind, std::string_view what);
  std::string take_name(std::string_view what);  ///< A word, or text in quotes.

  /// Throws kInvalidArgument, naming the file and the line.
  [[noreturn]] void refuse(std::string_view cause) const;
  [[noreturn]] void refuse_next(std::string_view expected) const;

 private:
  std::string where_;
  std::vector<Token> tokens_;  ///< The last is a kEnd.
  std::size_t next_ = 0;
};

/// `file` is its name for messages. Throws kInvalidArgument, naming the line.
std::vector<Statement> split_statements(std::string_view text, const std::string& file);

}  // namespace shardkeep::megatron
