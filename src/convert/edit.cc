#include "convert/edit.h"

#include <fnmatch.h>

#include <algorithm>
#include <regex>
#include <span>

#include "base/errors.h"
#include "convert/float32.h"
#include "convert/pattern.h"
#include "formats/torch_dtypes.h"
#include "plan/reserved_keys.h"
#include "tensor/cast.h"
#include "tensor/key_codec.h"

namespace shardkeep {
namespace {

/// The standard library matches by recursion, a level for each letter.
constexpr std::int64_t kLongestRenamed = 2048;

bool matches_any(const std::vector<std::string>& globs, const std::string& name) {
  return std::ranges::any_of(globs,
                             [&](const std::string& glob) { return glob_matches(glob, name); });
}

/// The ranks' own copies of a key are filtered with it.
std::string name_to_filter(const Key& key) {
  const auto copies = RankCopiesKey::parse(key);
  return (copies ? copies->original : key).to_string();
}

void require_matches(const Entries& entries, std::string_view option,
                     const std::vector<std::string>& globs) {
  for (const std::string& glob : globs) {
    if (matches_a_key(glob, entries)) continue;
    std::string hint;
    for (const std::string& other : {"*" + glob + "*", "*." + glob, glob + ".*"}) {
      if (matches_a_key(other, entries))
        hint = fmt::format("; a glob is for the whole name, as in {}", quote(other));
    }
    fail(ErrorCode::kInvalidArgument, "{} {} matches no key{}", option, quote(glob), hint);
  }
}

/// Returns whether any stored piece is left out.
bool filter(Entries& entries, const Edits& edits) {
  require_matches(entries, "--include", edits.include);
  require_matches(entries, "--exclude", edits.exclude);
  const auto count_stored = [&] {
    return std::ranges::count_if(entries, [](const auto& keyed) {
      return !keyed.second.tied_to && !keyed.second.runs.empty();
    });
  };
  const std::int64_t stored = count_stored();
  const std::size_t dropped = drop_filtered(entries, edits);
  if (dropped > 0 && std::ranges::all_of(
                         entries, [](const auto& keyed) { return is_bookkeeping(keyed.second); })) {
    fail(ErrorCode::kInvalidArgument, "--exclude leaves nothing to write");
  }
  return count_stored() < stored;
}

/// As std::regex_replace wants it.
std::string with_dollars(std::string_view replacement) {
  std::string text;
  for (std::size_t i = 0; i < replacement.size(); ++i) {
    const char next = i + 1 < replacement.size() ? replacement[i + 1] : '\0';
    const bool is_digit = next >= '0' && next <= '9';
    if (replacement[i] == '\\' && (is_digit || next == '.' || next == '\\')) {
      text += is_digit ? std::string("$0") + next : std::string(1, next);
      ++i;
    } else {
      text += replacement[i];
    }
  }
  return text;
}

std::string step_text(const Key::Step& step) {
  return step.kind == Key::Step::Kind::kText ? step.text : std::to_string(step.number);
}

Key with_steps(Key key, std::span<const Key::Step> steps) {
  for (const Key::Step& step : steps) {
    key = step.kind == Key::Step::Kind::kText ? key.child(step.text)
                                              : key.child(step.number, step.kind);
  }
  return key;
}

/// The key for `name`, with the nesting of `old`: the steps at either end that are still there are
/// kept, and what lies between them is one step. A key of one step stays so.
Key nest_like(const Key& old, std::string_view name) {
  const std::vector<Key::Step> steps = old.steps();
  if (steps.size() == 1) return name;
  std::size_t head = 0;
  for (; head + 1 < steps.size() && name.starts_with(step_text(steps[head]) + "."); ++head) {
    name.remove_prefix(step_text(steps[head]).size() + 1);
  }
  const Key start = with_steps({}, std::span(steps).first(head));
  std::size_t tail = steps.size();
  for (; tail > head; --tail) {
    const std::string last = step_text(steps[tail - 1]);
    if (name == last) return with_steps(start, std::span(steps).subspan(tail - 1));
    if (!name.ends_with("." + last)) break;
    name.remove_suffix(last.size() + 1);
  }
  return with_steps(start.child(name), std::span(steps).subspan(tail));
}

/// From old keys to new, for those that change.
std::map<Key, Key> choose_names(const Entries& entries, const std::vector<Rename>& renames) {
  std::vector<const Key*> keys;
  std::vector<std::string> names;
  for (const auto& [key, entry] : entries) {
    const auto copies = RankCopiesKey::parse(key);
    if (is_bookkeeping(entry) || (copies && entries.contains(copies->original))) continue;
    keys.push_back(&key);
    names.push_back(key.to_string());
  }
  for (const Rename& rename : renames) {
    for (const std::string& name : names)
      check_limit("bytes in a name to rename", std::ssize(name), kLongestRenamed);
    if (!replace_matches(rename.pattern, with_dollars(rename.replacement), names))
      fail(ErrorCode::kInvalidArgument, "--rename {} matches no key", quote(rename.pattern));
  }
  std::map<Key, Key> changed;
  std::map<std::string_view, const Key*> taken;
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const Key* key = keys[i];
    const std::string& name = names[i];
    const Key& other = *taken.emplace(name, key).first->second;
    if (other.to_string() != key->to_string()) {
      fail(ErrorCode::kInvalidArgument, "--rename gives both {} and {} the name {}", quote(other),
           quote(*key), quote(name));
    }
    if (name == key->to_string()) continue;
    if (name.empty()) fail(ErrorCode::kInvalidArgument, "--rename leaves {} no name", quote(*key));
    changed[*key] = nest_like(*key, name);
    check_limit("bytes in a key", std::ssize(KeyCodec::encode(changed[*key])), kMaxKeyBytes);
  }
  return changed;
}

void rename(Entries& entries, const std::vector<Rename>& renames, Edited& edited) {
  const std::map<Key, Key> changed = choose_names(entries, renames);
  const auto new_key = [&](const Key& key) {
    if (changed.contains(key)) return changed.at(key);
    const auto copies = RankCopiesKey::parse(key);
    if (!copies || !changed.contains(copies->original)) return key;
    return RankCopiesKey{changed.at(copies->original), copies->is_buffer}.key();
  };
  for (auto& [key, entry] : std::exchange(entries, {})) {
    entry.key = new_key(key);
    if (entry.tied_to) entry.tied_to = new_key(*entry.tied_to);
    if (entry.key != key) edited.origins[entry.key] = {key, entry.dtype};
    if (!entries.emplace(new_key(key), std::move(entry)).second) {
      fail(ErrorCode::kInvalidArgument, "--rename gives two keys the name {}", quote(new_key(key)));
    }
  }
}

void cast(Entries& entries, DType dtype, const hub::ModelConfig& config, Edited& edited) {
  const std::set<Key> kept = kept_in_float32(entries, config, dtype);
  std::vector<Key> narrow;
  for (const auto& [key, entry] : entries) {
    if (entry.kind == EntryKind::kTensor && entry.dtype >= DType::kF8E4M3) narrow.push_back(key);
  }
  bool any = false;
  for (auto& [key, entry] : entries) {
    if (entry.kind != EntryKind::kTensor) continue;
    any = any || can_cast(entry.dtype);
    const Key stored = entry.tied_to.value_or(key);
    if ((!narrow.empty() || config.is_quantized) && is_scale(stored.to_string())) continue;
    if (!can_cast(entry.dtype) || entry.dtype == dtype || kept.contains(stored)) continue;
    edited.origins.emplace(key, Edited::Origin{key, entry.dtype});
    edited.same_bytes = false;
    entry.dtype = dtype;
  }
  if (!kept.empty()) {
    edited.notes.push_back(fmt::format(
        "--dtype left as they are the tensors that the model keeps in float32: {}, such as {}",
        kept.size(), quote(*kept.begin())));
  }
  if (!narrow.empty()) {
    edited.notes.push_back(fmt::format(
        "--dtype left as they are the floats of 8 bits or fewer, and their scales: {}, such as {}",
        narrow.size(), quote(narrow[0])));
  } else if (!any) {
    edited.notes.emplace_back("--dtype changed nothing: there are no floating tensors");
  }
}

}  // namespace

bool glob_matches(const std::string& glob, const std::string& name) {
  return glob == name || ::fnmatch(glob.c_str(), name.c_str(), 0) == 0;
}

bool matches_a_key(const std::string& glob, const Entries& entries) {
  return std::ranges::any_of(
      entries, [&](const auto& keyed) { return glob_matches(glob, name_to_filter(keyed.first)); });
}

bool is_scale(const std::string& name) {
  return matches_any({"*scale*", "*absmax*", "*quant_map*"}, name);
}

Rename parse_rename(std::string_view text) {
  const std::size_t equals = text.rfind('=');
  if (equals == std::string_view::npos || equals == 0) {
    fail(ErrorCode::kInvalidArgument, R"({} is not of the form REGEX=TEXT, such as '^model\.=')",
         quote(std::string(text)));
  }
  Rename rename = {std::string(text.substr(0, equals)), std::string(text.substr(equals + 1))};
  const std::size_t groups = count_groups(rename.pattern);
  const std::string replacement = with_dollars(rename.replacement);
  const std::regex reference(R"(\$(\$|\d\d?))");
  for (std::sregex_iterator use(replacement.begin(), replacement.end(), reference), end; use != end;
       ++use) {
    if ((*use)[1] == "$" || std::stoul((*use)[1]) <= groups) continue;
    fail(ErrorCode::kInvalidArgument, "{} has no group {}", quote(rename.pattern),
         std::stoul((*use)[1]));
  }
  return rename;
}

DType parse_float_dtype(std::string_view text) {
  std::string name(text.starts_with("torch.") ? text.substr(6) : text);
  auto dtype = pytorch::dtype_from_torch("torch." + name);
  std::ranges::transform(name, name.begin(),
                         [](unsigned char letter) { return std::toupper(letter); });
  if (!dtype) dtype = parse_dtype(name.starts_with("FP") ? name.erase(1, 1) : name);
  if (dtype && can_cast(*dtype)) return *dtype;
  fail(ErrorCode::kInvalidArgument, "--dtype must be bf16, f16, f32 or f64, and not {}",
       quote(std::string(text)));
}

std::size_t drop_filtered(Entries& entries, const Edits& edits) {
  const std::size_t dropped = std::erase_if(entries, [&](const auto& keyed) {
    const std::string name = name_to_filter(keyed.first);
    return matches_any(edits.exclude, name) ||
           !(edits.include.empty() || is_bookkeeping(keyed.second) ||
             matches_any(edits.include, name));
  });
  std::map<Key, Key> heirs;
  for (auto& [key, entry] : entries) {
    if (!entry.tied_to || entries.contains(*entry.tied_to)) continue;
    const auto [heir, is_first] = heirs.emplace(*entry.tied_to, key);
    entry.tied_to = is_first ? std::nullopt : std::optional(heir->second);
  }
  return dropped;
}

void refuse_unreadable(const Checkpoint& checkpoint) {
  for (const auto& [key, reason] : checkpoint.unreadable) {
    if (!checkpoint.entries.contains(key)) continue;
    fail(ErrorCode::kUnsupported, "{}: {}; leave it out with --exclude", quote(key), reason);
  }
}

void drop_rank_copies(Entries& entries, bool values_matter) {
  std::erase_if(entries, [&](const auto& keyed) {
    const auto copies = RankCopiesKey::parse(keyed.first);
    const auto original = copies ? entries.find(copies->original) : entries.end();
    if (original == entries.end()) return false;
    if (copies->is_buffer || (original->second.kind != EntryKind::kTensor && !values_matter))
      return true;
    fail(ErrorCode::kMismatch,
         "{} differed between the ranks that saved it, and the destination has room for only one; "
         "leave it out with --exclude",
         quote(copies->original));
  });
}

Edited::Origin Edited::origin_of(const Entry& entry) const {
  const auto found = origins.find(entry.key);
  return found != origins.end() ? found->second : Origin{entry.key, entry.dtype};
}

Edited edit(Checkpoint& checkpoint, const Edits& edits, const hub::ModelConfig& config,
            const std::function<void()>& remake) {
  Edited edited;
  edited.same_bytes = !filter(checkpoint.entries, edits) && !remake;
  refuse_unreadable(checkpoint);
  if (remake) remake();
  if (!edits.renames.empty()) rename(checkpoint.entries, edits.renames, edited);
  if (edits.dtype) cast(checkpoint.entries, *edits.dtype, config, edited);
  return edited;
}

}  // namespace shardkeep
