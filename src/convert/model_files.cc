#include "convert/model_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/errors.h"
#include "formats/hub/config.h"
#include "formats/hub/json.h"
#include "storage/files.h"

namespace shardkeep {
namespace {

constexpr const char* kSigns =
    "@(config.json|adapter_config.json|tokenizer*.json|modules.json|tokenizer)";

constexpr const char* kConfigs =
    "@(?(adapter_|generation_|processor_|?(video_)preprocessor_|?(audio_)tokenizer_|"
    "?(hf_)quant?(ize|ization)_|sentence_*_|router_)config|config_sentence_transformers|modules)"
    ".json";

constexpr const char* kTokenizerFiles =
    "@(tokenizer?(.*).json|*.@(model|tiktoken|spm|tokenizer)|tokenizer.model.v+([0-9])|"
    "?(*_)vocab?([-_]*).@(json|txt|bpe)|@(merges|dict).txt|bpe.codes|chat_template*.@(json|jinja)|"
    "@(added_tokens|special_tokens_map|tekken|normalizer|emoji|byte_maps|word_shape|"
    "word_pronunciation).json)";

constexpr const char* kDocuments =
    "@(README|LICEN[CS]E?([-_]*([!.]))|*[-_]LICEN[CS]E|NOTICE|USE_POLICY)?(.md|.txt)";

/// What transformers calls a model's own code. Other modules count if something refers to them.
constexpr const char* kCode =
    "@(modeling|configuration|tokenization|?(image_|video_)processing|feature_extraction)_*.py";

/// The modules of sentence-transformers may have weights of their own.
constexpr const char* kWeights = "@(model.safetensors|pytorch_model.bin)";

constexpr int kMaxDepth = 3;

bool matches(const char* pattern, const std::string& name) {
  return ::fnmatch(pattern, name.c_str(), FNM_EXTMATCH | FNM_PERIOD) == 0;
}

class Finder {
 public:
  Finder(Storage& storage, const Path& root) : storage_(storage), root_(root) {}

  void add_model(const Path& inner, int depth) {
    std::vector<std::string> classes;  // Each is "MODULE.CLASS".
    for (const std::string& name : sorted_names(storage_, path_of(inner))) {
      const Path path = inner / name;
      if (matches(kConfigs, name)) {
        if (add_file(path)) add_classes(hub::parse_leniently(read(path)), false, classes);
      } else if (matches(kTokenizerFiles, name) || matches(kDocuments, name) ||
                 (depth > 0 && matches(kWeights, name))) {
        add_file(path);
      } else if (matches(kCode, name)) {
        add_code(path);
      } else if (name == "additional_chat_templates") {
        add_matching(path, "*.jinja");
      } else if (name == "custom_generate") {
        add_matching(path, "@(*.py|requirements.txt)");
      } else if (matches("?(*_)tokenizer", name) || (depth > 0 && matches("*_+([0-9])_*", name))) {
        add_subfolder(path, depth);  // The second are the routes of a Router module.
      }
    }
    if (found.contains(inner / "modules.json")) add_modules(inner, depth, classes);
    for (const std::string& name : classes) {
      const Path file = name.substr(0, name.find('.')) + ".py";
      if (file == file.filename() && storage_.status(root_ / inner / file)) add_code(inner / file);
    }
  }

  std::set<std::string> found;

 private:
  Path path_of(const Path& inner) const { return inner.empty() ? root_ : root_ / inner; }
  Bytes read(const Path& path) { return read_file(storage_, root_ / path, hub::kMaxJsonBytes); }

  bool is_folder(const Path& path) {
    return storage_.status(root_ / path).value_or(FileStatus()).is_folder;
  }

  /// False if it is a folder, or was known.
  bool add_file(const Path& path) {
    const auto status = storage_.status(root_ / path);
    if (!status) fail(ErrorCode::kCorrupt, "{} is a link to nothing", quote(root_ / path));
    return !status->is_folder && found.insert(path).second;
  }

  void add_matching(const Path& inner, const char* pattern) {
    if (!is_folder(inner)) return;
    for (const std::string& name : sorted_names(storage_, root_ / inner)) {
      if (matches(pattern, name)) add_file(inner / name);
    }
  }

  void add_subfolder(const Path& inner, int depth) {
    if (depth < kMaxDepth && is_folder(inner)) add_model(inner, depth + 1);
  }

  /// With the modules that it imports from its own folder.
  void add_code(const Path& path) {
    if (!add_file(path)) return;
    const std::string code(text_of(read(path)));
    for (const std::string& name : sorted_names(storage_, path_of(path.parent_path()))) {
      if (!matches("*.py", name)) continue;
      const std::string module = Path(name).stem();
      if (code.find("from ." + module + " ") != std::string::npos ||
          code.find("from . import " + module) != std::string::npos) {
        add_code(path.parent_path() / name);
      }
    }
  }

  void add_modules(const Path& inner, int depth, std::vector<std::string>& classes) {
    for (const hub::Json& module : hub::parse_leniently(read(inner / "modules.json"))) {
      if (!module.is_object()) continue;
      add_classes(module.value("type", hub::Json()), true, classes);
      const hub::Json path = module.value("path", hub::Json());
      if (!path.is_string() || !stays_in_folder(path.get<std::string>())) continue;
      const Path folder = (inner / path.get<std::string>() / "").lexically_normal().parent_path();
      if (!folder.empty() && folder != inner) add_subfolder(folder, depth);
    }
  }

  static void add_classes(const hub::Json& json, bool names_classes,
                          std::vector<std::string>& classes) {
    if (json.is_string() && names_classes) classes.push_back(json.get<std::string>());
    if (!json.is_structured()) return;
    for (const auto& item : json.items()) {
      add_classes(item.value(),
                  names_classes || item.key() == "auto_map" || item.key() == "custom_pipelines",
                  classes);
    }
  }

  Storage& storage_;
  const Path& root_;
};

}  // namespace

std::vector<std::string> find_model_files(Storage& storage, const Path& folder) {
  if (!has_name(storage, folder, [](const std::string& name) { return matches(kSigns, name); }))
    return {};
  Finder finder(storage, folder);
  finder.add_model({}, 0);
  return {finder.found.begin(), finder.found.end()};
}

bool is_document_or_code(const std::string& name) {
  return matches(kDocuments, name) || (name.ends_with(".py") && Path(name).parent_path().empty());
}

}  // namespace shardkeep
