#include "convert/megatron/map_file.h"

#include <algorithm>

#include "base/errors.h"

namespace shardkeep::megatron {
namespace {

template <typename T>
using Choice = std::pair<std::string_view, T>;

constexpr auto kBuiltInFiles = std::to_array<Choice<std::string_view>>({
#include "families.inc"
});

constexpr auto kScopes = std::to_array<Choice<Scope>>({{"first", Scope::kFirstStage},
                                                       {"layer", Scope::kLayer},
                                                       {"expert", Scope::kExpert},
                                                       {"last", Scope::kLastStage}});

constexpr auto kCuts = std::to_array<Choice<Cut>>({{"none", Cut::kNone},
                                                   {"column", Cut::kColumn},
                                                   {"row", Cut::kRow},
                                                   {"gated", Cut::kGated},
                                                   {"vocabulary", Cut::kVocabulary}});

constexpr std::array kTensorFields = {"when", "hub",  "shares",    "groups", "unit", "rows",
                                      "cut",  "bias", "zero_bias", "alias",  "twin"};

template <typename T, std::size_t kCount>
const Choice<T>& take_one_of(Statement& statement, const std::array<Choice<T>, kCount>& choices) {
  std::string all;
  for (const Choice<T>& choice : choices) {
    if (statement.take(choice.first)) return choice;
    all += fmt::format("{}{}", all.empty() ? "one of " : ", ", choice.first);
  }
  statement.refuse_next(all);
}

Expression take_after(std::string_view word, Statement& statement) {
  statement.expect(word);
  return parse_expression(statement);
}

Expression take_any_test(Statement& statement) {
  return statement.take("when") ? parse_expression(statement) : always(true);
}

Form take_form(Statement& statement) {
  Form form = {.names = {statement.take_name("a name")}, .where = statement.where()};
  while (!statement.at_end() && !statement.is_next("when")) {
    if (statement.take("transposed")) {
      form.is_transposed = true;
    } else if (statement.take("interleaved")) {
      form.is_interleaved = true;
    } else {
      form.names.push_back(statement.take_name("a name"));
    }
  }
  form.when = take_any_test(statement);
  return form;
}

void check_form(const Form& form, const Tensor& tensor) {
  const Statement statement(form.where, {});
  if (form.names.size() != 1 && form.names.size() != tensor.shares.size()) {
    statement.refuse(fmt::format("it has {} names, and the tensor's `shares` has {} parts",
                                 form.names.size(), tensor.shares.size()));
  }
  if (form.is_interleaved && form.names.size() != 1)
    statement.refuse("only one name for all the parts can be interleaved");
  for (std::string name : form.names) {
    const std::size_t hole = name.find(kExpertHole);
    if (hole != name.npos) name.erase(hole, kExpertHole.size());
    if (name.find_first_of("{}") != name.npos || (hole != name.npos) != form.names_each_expert() ||
        (hole != name.npos && tensor.scope != Scope::kExpert)) {
      statement.refuse("braces can hold only {expert}, once in each name of an expert's tensor");
    }
  }
}

/// Adds what one file says to a Family.
class MapParser {
 public:
  MapParser(Family& family, std::set<std::string_view>& included)
      : family_(family), included_(included) {}

  void parse(std::string_view text, const std::string& file) {
    for (Statement& statement : split_statements(text, file)) {
      const std::string word = statement.take(Statement::Kind::kWord, "a statement");
      if (std::ranges::find(kTensorFields, word) != kTensorFields.end()) {
        add_to_tensor(word, statement);
      } else if (word == "because") {
        if (rule_ == nullptr) statement.refuse("`because` must follow `require` or `forbid`");
        std::exchange(rule_, nullptr)->cause = statement.take(Statement::Kind::kText, "a cause");
      } else {
        tensor_ = nullptr;
        rule_ = nullptr;
        add(word, statement);
      }
      statement.expect_end();
    }
  }

 private:
  void add(const std::string& word, Statement& statement) {
    if (word == "include") return include(statement);
    if (word == "tensor") return add_tensor(statement);
    if (word == "pair") return add_pair(statement);
    if (word == "let") return define(word, family_.lets, statement);
    if (word == "default") return define(word, family_.defaults, statement);
    if (word == "fact") return define(word, family_.facts, statement);
    if (word == "unset") return define(word, family_.unset, statement);
    if (word == "argument" || word == "setting") {
      const std::string name = take_new_name("argument", statement);
      family_.arguments[name] = {take_after("=", statement), take_any_test(statement),
                                 word == "setting"};
    } else if (word == "require" || word == "forbid") {
      auto& rules = word == "require" ? family_.requirements : family_.prohibitions;
      rule_ = &rules.emplace_back(Rule{parse_expression(statement)});
    } else if (word == "need") {
      while (!statement.at_end()) need(statement.take_name("a fact"));
    } else if (word == "restored") {
      while (!statement.at_end()) family_.restored.insert(statement.take_name("an argument"));
    } else {
      say_once(word, statement);
      add_header(word, statement);
    }
  }

  void add_header(const std::string& word, Statement& statement) {
    if (word == "family") {
      family_.model_type = statement.take_name("a model_type");
      family_.architecture = statement.take_name("the name of a class");
    } else if (word == "prefix") {
      family_.prefix = statement.take_name("the start of a name");
    } else if (word == "layers") {
      family_.layers = statement.take_name("the start of a name");
    } else if (word == "custom") {
      family_.custom = statement.take(Statement::Kind::kText, "a cause");
    } else if (word == "detect") {
      family_.detect = parse_expression(statement);
    } else {
      statement.refuse(fmt::format("there is no statement {}", abbreviate(quote(word))));
    }
  }

  void include(Statement& statement) {
    if (!said_.empty()) statement.refuse("`include` must come first, or it would undo the rest");
    const auto& [name, text] = take_one_of(statement, kBuiltInFiles);
    if (included_.insert(name).second)
      MapParser(family_, included_).parse(text, fmt::format("the built-in {}.map", name));
  }

  void define(const std::string& word, Definitions& definitions, Statement& statement) {
    const std::string name = take_new_name(word, statement);
    definitions[name] = take_after("=", statement);
  }

  void add_pair(Statement& statement) {
    const std::string argument = take_new_name("argument", statement);
    const std::string fact = take_new_name("fact", statement);
    family_.arguments[argument] = {Expression::named(fact, statement.where())};
    family_.facts[fact] = Expression::named(argument, statement.where());
    need(fact);
  }

  void need(const std::string& fact) {
    if (std::ranges::count(family_.needs, fact) == 0) family_.needs.push_back(fact);
  }

  void add_tensor(Statement& statement) {
    const Scope scope = take_one_of(statement, kScopes).second;
    const std::string name = statement.take_name("Megatron's name");
    say_once("tensor " + name, statement);
    const auto old = std::ranges::find(family_.tensors, name, &Tensor::name);
    tensor_ = old != family_.tensors.end() ? &*old : &family_.tensors.emplace_back();
    *tensor_ = {scope, {{name, always(true)}}, statement.where()};
  }

  void add_to_tensor(const std::string& word, Statement& statement) {
    if (tensor_ == nullptr) statement.refuse(fmt::format("`{}` must follow `tensor`", word));
    if (word == "hub") return tensor_->forms.push_back(take_form(statement));
    if (word == "alias" || word == "twin") {
      return tensor_->names.push_back({statement.take_name("Megatron's name"),
                                       word == "twin" ? take_any_test(statement) : always(false)});
    }
    say_once(fmt::format("{} of {}", word, tensor_->name()), statement);
    if (word == "when") tensor_->when = parse_expression(statement);
    if (word == "groups") tensor_->groups = parse_expression(statement);
    if (word == "unit") tensor_->unit = parse_expression(statement);
    if (word == "rows") tensor_->rows = parse_expression(statement);
    if (word == "cut") tensor_->cut = take_one_of(statement, kCuts).second;
    if (word == "bias") tensor_->has_bias = take_any_test(statement);
    if (word == "zero_bias") tensor_->has_zero_bias = take_any_test(statement);
    if (word == "shares") {
      tensor_->shares = {parse_expression(statement)};
      while (statement.take(",")) tensor_->shares.push_back(parse_expression(statement));
    }
  }

  std::string take_new_name(const std::string& word, Statement& statement) {
    std::string name = statement.take(Statement::Kind::kWord, "a name");
    if (std::ranges::count(name, '.') > 3) statement.refuse("the name has too many dots");
    say_once(fmt::format("{} {}", word, name), statement);
    return name;
  }

  void say_once(const std::string& subject, const Statement& statement) {
    const auto [first, is_new] = said_.emplace(subject, statement.where());
    if (!is_new) {
      statement.refuse(
          fmt::format("{} is already given in {}", abbreviate(quote(subject)), first->second));
    }
  }

  Family& family_;
  std::set<std::string_view>& included_;
  std::map<std::string, std::string> said_;  ///< What this file has defined, and where.
  Tensor* tensor_ = nullptr;                 ///< That the next statement may add to,
  Rule* rule_ = nullptr;                     ///< as is this.
};

/// Null for a file that is only for others to include.
SharedFamily parse_any_map(std::string_view text, const std::string& file) {
  const auto family = std::make_shared<Family>();
  std::set<std::string_view> included;
  MapParser parser(*family, included);
  parser.parse(text, file);
  for (const Tensor& tensor : family->tensors) {
    for (const Form& form : tensor.forms) check_form(form, tensor);
    if (tensor.rows && tensor.shares.size() > 1)
      Statement(tensor.where, {}).refuse("a tensor with `shares` cannot have `rows`");
  }
  return family->model_type.empty() ? nullptr : family;
}

}  // namespace

SharedFamily parse_map(std::string_view text, const std::string& file) {
  SharedFamily family = parse_any_map(text, file);
  const auto require = [&](bool holds, const char* statement) {
    if (!holds) fail(ErrorCode::kInvalidArgument, "{} has no `{}` statement", file, statement);
  };
  require(family != nullptr, "family");
  require(!family->layers.empty(), "layers");
  require(family->arguments.contains("num_layers"), "argument num_layers");
  require(family->arguments.contains("num_experts") ||
              std::ranges::count(family->tensors, Scope::kExpert, &Tensor::scope) == 0,
          "argument num_experts");
  return family;
}

const std::vector<SharedFamily>& built_in_families() {
  static const std::vector<SharedFamily> families = [] {
    std::vector<SharedFamily> all;
    for (const auto& [name, text] : kBuiltInFiles) {
      if (auto family = parse_any_map(text, fmt::format("the built-in {}.map", name)))
        all.push_back(std::move(family));
    }
    return all;
  }();
  return families;
}

}  // namespace shardkeep::megatron
