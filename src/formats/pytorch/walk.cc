#include "formats/pytorch/walk.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/errors.h"
#include "formats/pytorch/tensors.h"
#include "plan/entry.h"
#include "tensor/key_codec.h"

namespace shardkeep::pytorch {
namespace {

using Kind = Object::Kind;

constexpr int kMaxNesting = 100;

bool is_module(const Object& object) {
  return object.is_instance() && object.pairs() == nullptr && object.find("_modules") != nullptr &&
         object.find("_parameters") != nullptr;
}

bool is_step(const Object& key) { return key.kind == Kind::kText || key.kind == Kind::kInteger; }

/// The items of a dict, or of a class that derives from one, whose keys can all be steps.
const Object::Items* named_items(const Object& object) {
  const Object& assigned = object.part(Object::kAssigned);
  const Object::Items* pairs = object.pairs() != nullptr ? object.pairs() : assigned.pairs();
  for (std::size_t i = 0; pairs != nullptr && i < pairs->size(); i += 2) {
    if (!is_step(*(*pairs)[i])) return nullptr;
  }
  return pairs;
}

class Walker {
 public:
  Walker(const Pickle& pickle, const VisitLeaf& visit) : pickle_(pickle), visit_leaf_(visit) {}

  void walk(const Key& key, const Object& object) {
    if ((key == Key() && named_items(object) != nullptr) ||
        (has_tensors(object, 0) && !is_tensor(object)))
      return add_parts(key, object, 0);
    add(key != Key() ? key : is_tensor(object) ? "tensor" : "value", object, 0);
  }

 private:
  /// Whether it is a tensor, or leads to one by steps.
  bool has_tensors(const Object& object, int depth) {
    if (is_tensor(object)) return true;
    if (object.items.empty() || depth > kMaxNesting) return false;
    const auto [place, is_new] = has_tensors_.emplace(&object, false);
    bool& answer = place->second;
    if (!is_new) return answer;
    const bool is_sequence = object.kind == Kind::kList || object.kind == Kind::kTuple;
    const Object::Items* parts = is_sequence ? &object.items : named_items(object);
    return answer = is_module(object) ||
                    (parts != nullptr && std::ranges::any_of(*parts, [&](const Object* part) {
                       return has_tensors(*part, depth + 1);
                     }));
  }

  /// Containers may be shared, so a small pickle can stand for a tree of any size.
  void spend(std::int64_t name_bytes, int depth) {
    check_limit("levels of nesting", depth, kMaxNesting);
    check_limit("bytes in a key", name_bytes, kMaxKeyBytes);
    spent_ += 256 + name_bytes;
    if (spent_ > (1 << 20) + 256 * pickle_.length()) {
      fail(ErrorCode::kUnsupported, "it repeats its own parts too often to be listed");
    }
  }

  void add(const Key& key, const Object& object, int depth) {
    spend(std::ssize(KeyCodec::encode(key)), depth);
    if (!is_tensor(object) && has_tensors(object, depth)) return add_parts(key, object, depth);
    visit_leaf_(key, object);
  }

  void add_parts(const Key& key, const Object& object, int depth) {
    if (is_module(object)) return add_module(key, "", object, depth);
    if (const Object::Items* pairs = named_items(object)) {
      for (std::size_t i = 0; i < pairs->size(); i += 2) {
        const Object& name = *(*pairs)[i];
        add(name.kind == Kind::kText ? key.child(name.text) : key.child(name.number),
            *(*pairs)[i + 1], depth + 1);
      }
      return;
    }
    const auto step =
        object.kind == Kind::kList ? Key::Step::Kind::kListIndex : Key::Step::Kind::kTupleIndex;
    for (std::int64_t i = 0; i < std::ssize(object.items); ++i) {
      add(key.child(i, step), *object.items[i], depth + 1);
    }
  }

  void add_module(const Key& key, const std::string& prefix, const Object& module, int depth) {
    std::set<std::string_view> transient;
    if (const Object* names = module.find("_non_persistent_buffers_set")) {
      for (const Object* name : (names->is_instance() ? names->argument(0) : *names).items) {
        spend(0, depth);
        transient.insert(name->text);
      }
    }
    for (const std::string_view group : {"_parameters", "_buffers", "_modules"}) {
      const Object::Items* pairs =
          module.find(group) != nullptr ? module.at(group).pairs() : nullptr;
      for (std::size_t i = 0; pairs != nullptr && i < pairs->size(); i += 2) {
        const std::string name = prefix + std::string((*pairs)[i]->string());
        const Object& part = *(*pairs)[i + 1];
        spend(std::ssize(name), depth);
        if (part.kind == Kind::kNone || transient.contains((*pairs)[i]->text)) continue;
        if (group == "_modules" && is_module(part)) {
          add_module(key, name + ".", part, depth + 1);
        } else {
          add(key.child(name), part, depth + 1);
        }
      }
    }
  }

  const Pickle& pickle_;
  const VisitLeaf& visit_leaf_;
  std::int64_t spent_ = 0;
  std::unordered_map<const Object*, bool> has_tensors_;
};

}  // namespace

void walk(const Pickle& pickle, const Key& key, const Object& object, const VisitLeaf& visit) {
  Walker(pickle, visit).walk(key, object);
}

}  // namespace shardkeep::pytorch
