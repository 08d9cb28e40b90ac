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
  const Items* all = pairs() != nullptr ? pairs() : part(kState).pairs();
  for (std::size_t i = 0; all != nullptr && i < all->size(); i += 2) {
    if ((*all)[i]->kind == Kind::kText && (*all)[i]->text == key) return (*all)[i + 1];
  }
  return nullptr;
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

}  // namespace shardkeep::pytorch
