#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "convert/latest.h"
#include "formats/hub/json.h"
#include "formats/safetensors/publish.h"
#include "python/calls.h"
#include "python/splices.h"
#include "python/values.h"
#include "storage/by_scheme.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep::python {
namespace {

using namespace nb::literals;

/// Collective. What the coordinator's `work` returns, given `path`.
template <typename Work>
auto ask_coordinator(Session& session, const char* verb, const Path& path, Work work) {
  using Result = std::invoke_result_t<Work, Storage&, const Path&>;
  return wire::decode<Result>(session.call([&](Engine& engine) {
    return engine.on_coordinator(verb, path, "",
                                 [work](Storage& storage, const Path& found, Monitor& /*monitor*/) {
                                   return wire::encode(work(storage, found));
                                 });
  }));
}

Path find_source(Session& session, const Path& path) {
  return ask_coordinator(session, "export", path, [](Storage& storage, const Path& given) {
    std::vector<std::string> notes;
    return find_latest(storage, given, notes).string();
  });
}

bool check_folder(Session& session, const Path& path, bool is_adapter, bool overwrite) {
  using Form = safetensors::Publisher::Form;
  return ask_coordinator(session, "export to", path, [=](Storage& storage, const Path& folder) {
    safetensors::Publisher(storage, folder, is_adapter ? Form::kAdapter : Form::kModel, overwrite,
                           "")
        .check();
    return storage.status(folder).has_value();
  });
}

void remove_draft(Session& session, const Path& path, bool with_parent) {
  ask_coordinator(session, "remove", path, [=](Storage& storage, const Path& draft) {
    std::vector<Path> paths;
    if (storage.status(draft)) {
      for (const std::string& name : sorted_names(storage, draft)) paths.push_back(draft / name);
    }
    paths.push_back(draft);
    if (with_parent) paths.push_back(parent_of(draft));
    remove_quietly(storage, paths);
    return true;
  });
}

/// Nothing if there is no such file.
std::optional<nb::bytes> read_json_file(const Path& given) {
  Bytes text;
  {
    const nb::gil_scoped_release release;
    const auto storage = storage_by_scheme();
    const Path path = resolve_path(given);
    const auto status = storage->status(path);
    if (!status || status->is_folder) return std::nullopt;
    text = read_file(*storage, path, hub::kMaxJsonBytes);
  }
  return nb::bytes(text.data(), text.size());
}

nb::list list_entries(const Path& path) {
  std::vector<EntryInfo> entries;
  {
    const nb::gil_scoped_release release;
    entries = list(path);
  }
  nb::list all;
  for (const EntryInfo& entry : entries) {
    all.append(nb::make_tuple(from_key(entry.key), static_cast<int>(entry.kind), entry.shape,
                              from_key(entry.tied_to.value_or(entry.key))));
  }
  return all;
}

ConvertOptions export_options(const nb::list& splices,
                              std::map<std::string, std::string> companions,
                              const std::optional<std::string>& dtype, std::int64_t max_file_bytes,
                              std::int64_t memory, bool overwrite, std::string action) {
  ConvertOptions options = {.target = ConvertOptions::Target::kSafetensorsFolder,
                            .max_file_bytes = max_file_bytes,
                            .overwrite = overwrite,
                            .splices = to_splices(splices),
                            .companions = std::move(companions),
                            .action = std::move(action)};
  if (dtype) options.edits.dtype = parse_float_dtype(*dtype);
  if (memory > 0) options.memory = std::max(memory, kLeastConvertMemory);
  return options;
}

}  // namespace

void bind_export(nb::module_& module) {
  nb::class_<ConvertOptions>(module, "ExportOptions")
      .def(nb::new_(&export_options), "splices"_a, "companions"_a, "dtype"_a.none(),
           "max_file_bytes"_a, "memory"_a, "overwrite"_a, "action"_a);
  module.def("find_source", find_source);
  module.def("check_export_folder", check_folder);
  module.def("remove_draft", remove_draft);
  module.def("read_json_file", read_json_file);
  module.def("list_entries", list_entries);
  module.def("export", [](Session& session, const Path& source, const Path& folder,
                          const ConvertOptions& options) {
    return session.convert(resolve_path(source), resolve_path(folder), options).notes;
  });
}

}  // namespace shardkeep::python
