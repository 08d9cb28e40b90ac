#include "convert/pattern.h"

#include <pthread.h>

#include <functional>
#include <iterator>
#include <regex>
#include <system_error>

#include "base/errors.h"

namespace shardkeep {
namespace {

// For one name. The steps take a second or so.
constexpr std::int64_t kMostMatchSteps = 100'000'000;
constexpr std::uintptr_t kMostMatchStack = 16 << 20;

/// Runs `work` with more stack than `pattern` can use while it is compiled, or between two steps of
/// a match. Only what is used of that takes memory.
void with_stack_for(const std::string& pattern, const std::function<void()>& work) {
  std::optional<Error> error;
  std::function<void()> body = [&] { error = error_from(work); };
  const auto start = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  pthread_attr_t attributes;
  ::pthread_attr_init(&attributes);
  ::pthread_attr_setstacksize(&attributes, 4 * kMostMatchStack + 4096 * pattern.size());
  pthread_t thread = {};
  const int failure = ::pthread_create(&thread, &attributes, start, &body);
  ::pthread_attr_destroy(&attributes);
  if (failure != 0) {
    fail(ErrorCode::kInternal, "cannot start a thread: {}",
         std::generic_category().message(failure));
  }
  ::pthread_join(thread, nullptr);
  if (error) throw Error(*error);
}

std::regex compile_pattern(const std::string& pattern) {
  try {
    return std::regex(pattern);
  } catch (const std::regex_error& error) {
    fail(ErrorCode::kInvalidArgument, "{} is not a regular expression: {}",
         abbreviate(quote(pattern)), error.what());
  }
}

/// What the matches in one name have used. Stacks grow downwards.
class MatchBudget {
 public:
  /// Throws std::regex_error once it is spent.
  void step() {
    if (++steps_ > kMostMatchSteps || stack_position() < stack_limit_)
      throw std::regex_error(std::regex_constants::error_complexity);
  }

 private:
  static std::uintptr_t stack_position() {
    return reinterpret_cast<std::uintptr_t>(__builtin_frame_address(0));
  }

  std::int64_t steps_ = 0;
  std::uintptr_t stack_limit_ = stack_position() - kMostMatchStack;
};

/// An iterator over a name. The matcher compares it with the end before each letter that it tries,
/// and that counts as a step.
class MeteredIterator {
 public:
  // NOLINTBEGIN(readability-identifier-naming)
  using iterator_category = std::bidirectional_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;
  // NOLINTEND(readability-identifier-naming)

  MeteredIterator() = default;
  MeteredIterator(const char* letter, MatchBudget& budget) : letter_(letter), budget_(&budget) {}

  const char& operator*() const { return *letter_; }
  MeteredIterator& operator++() { return ++letter_, *this; }
  MeteredIterator& operator--() { return --letter_, *this; }
  MeteredIterator operator++(int) { return {letter_++, *budget_}; }
  MeteredIterator operator--(int) { return {letter_--, *budget_}; }

  bool operator==(const MeteredIterator& other) const {
    if (budget_ != nullptr) budget_->step();
    return letter_ == other.letter_;
  }

 private:
  const char* letter_ = nullptr;
  MatchBudget* budget_ = nullptr;
};

bool replace_in(std::string& name, const std::regex& pattern, const std::string& replacement) {
  MatchBudget budget;
  const MeteredIterator begin(name.data(), budget);
  const MeteredIterator end(std::to_address(name.end()), budget);
  if (!std::regex_search(begin, end, pattern)) return false;
  std::string result;
  std::regex_replace(std::back_inserter(result), begin, end, pattern, replacement);
  name = std::move(result);
  return true;
}

}  // namespace

std::size_t count_groups(const std::string& pattern) {
  std::size_t groups = 0;
  with_stack_for(pattern, [&] { groups = compile_pattern(pattern).mark_count(); });
  return groups;
}

bool replace_matches(const std::string& pattern, const std::string& replacement,
                     std::span<std::string> names) {
  bool any = false;
  with_stack_for(pattern, [&] {
    const std::regex compiled = compile_pattern(pattern);
    for (std::string& name : names) {
      try {
        any = replace_in(name, compiled, replacement) || any;
      } catch (const std::regex_error&) {
        fail(ErrorCode::kInvalidArgument,
             "the pattern {} is too complex to match against {}; write it without a repeat inside "
             "a repeat",
             abbreviate(quote(pattern)), abbreviate(quote(name)));
      }
    }
  });
  return any;
}

}  // namespace shardkeep
