#include "base/errors.h"
#include "formats/pytorch/pickle.h"
#include "tensor/box.h"

namespace shardkeep::pytorch {
namespace {

const Object& none() {
  static const Object object;
  return object;
}

[[noreturn]] void refuse_as_not(std::string_view wanted) {
  fail(ErrorCode::kCorrupt, "its pickle has something else where {} belongs", wanted);
}

const Object* find_in(const Object::Items* pairs, std::string_view key) {
  for (std::size_t i = 0; pairs != nullptr && i < pairs->size(); i += 2) {
    if ((*pairs)[i]->kind == Object::Kind::kText && (*pairs)[i]->text == key)
      return (*pairs)[i + 1];
  }
  return nullptr;
}

}  // namespace

std::string_view Object::name() const {
  const Object& global = is_instance() ? part(kCallee) : *this;
  return global.kind == Kind::kGlobal ? global.text : "";
}

const Object& Object::part(Part which) const {
  return is_instance() && which < items.size() ? *items[which] : none();
}

const Object& Object::argument(std::size_t position) const {
  const Items& arguments = part(kArguments).items;
  return position < arguments.size() ? *arguments[position] : none();
}

const Object::Items* Object::pairs() const {
  if (kind == Kind::kDict) return &items;
  const bool is_mapping = kind == Kind::kCall && (name() == "collections.OrderedDict" ||
                                                  name() == "collections.defaultdict");
  return is_mapping ? &part(kAssigned).items : nullptr;
}

const Object* Object::find(std::string_view key) const {
  if (pairs() != nullptr) return find_in(pairs(), key);
  const Object& state = part(kState);
  if (state.kind != Kind::kTuple || state.items.size() != 2) return find_in(state.pairs(), key);
  const Object* attribute = find_in(state.items[0]->pairs(), key);
  return attribute != nullptr ? attribute : find_in(state.items[1]->pairs(), key);
}

const Object& Object::get(std::string_view key) const {
  const Object* found = find(key);
  return found != nullptr ? *found : none();
}

const Object& Object::at(std::string_view key) const {
  const Object* found = find(key);
  if (found == nullptr) refuse_as_not(fmt::format("an object with '{}'", key));
  return *found;
}

std::int64_t Object::integer() const {
  if (kind != Kind::kInteger) refuse_as_not("an integer");
  return number;
}

std::string_view Object::string() const {
  if (kind != Kind::kText) refuse_as_not("a string");
  return text;
}

const Object::Items& Object::sequence() const {
  const Object& inner = name() == "torch.Size" ? argument(0) : *this;
  if (inner.kind != Kind::kTuple && inner.kind != Kind::kList) refuse_as_not("a sequence");
  return inner.items;
}

Dims Object::counts() const {
  check_limit("axes in a tensor", std::ssize(sequence()), kMaxAxes);
  Dims dims;
  for (const Object* item : sequence()) {
    if (dims.emplace_back(item->integer()) < 0) refuse_as_not("a count");
  }
  return dims;
}

void for_each_pair(const Object& dict,
                   const std::function<void(const Object&, const Object&)>& visit) {
  if (dict.is_none()) return;
  const Object::Items* pairs = dict.pairs();
  if (pairs == nullptr) refuse_as_not("a dict");
  for (std::size_t i = 0; i < pairs->size(); i += 2) visit(*(*pairs)[i], *(*pairs)[i + 1]);
}

}  // namespace shardkeep::pytorch
