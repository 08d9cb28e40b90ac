// shardkeep._core. It is private to the package, and shardkeep/_core.pyi describes it.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "convert/edit.h"
#include "formats/native/filenames.h"
#include "plan/layout.h"
#include "plan/nearest.h"
#include "plan/reserved_keys.h"
#include "python/calls.h"
#include "python/gloo_network.h"
#include "python/values.h"
#include "shardkeep/memory.h"
#include "storage/by_scheme.h"
#include "storage/files.h"
#include "storage/paths.h"

namespace shardkeep::python {
namespace {

using namespace nb::literals;

void bind_errors(nb::module_& module) {
  nb::enum_<ErrorCode>(module, "ErrorCode", "The kind of an Error.")
      .value("INVALID_ARGUMENT", ErrorCode::kInvalidArgument,
             "The caller's input is wrong, or the ranks disagree about it.")
      .value("MISMATCH", ErrorCode::kMismatch,
             "The checkpoint does not hold what a load asked for.")
      .value("NOT_FOUND", ErrorCode::kNotFound, "There is no checkpoint at the path.")
      .value("ALREADY_EXISTS", ErrorCode::kAlreadyExists,
             "The path is taken, and overwriting was not asked for.")
      .value("CORRUPT", ErrorCode::kCorrupt, "A file is damaged, incomplete or missing.")
      .value("REPLACED", ErrorCode::kReplaced,
             "The checkpoint was replaced or removed while it was being read.")
      .value("UNSUPPORTED", ErrorCode::kUnsupported,
             "A format, a type or a feature that this version lacks.")
      .value("STORAGE", ErrorCode::kStorage, "The file system refused or failed.")
      .value("DEVICE", ErrorCode::kDevice, "The accelerator's driver refused or failed.")
      .value("OUT_OF_MEMORY", ErrorCode::kOutOfMemory, "Memory could not be allocated.")
      .value("TIMEOUT", ErrorCode::kTimeout, "A rank made no progress for too long.")
      .value("COMMUNICATION", ErrorCode::kCommunication,
             "The ranks lost contact, so the outcome is unknown.")
      .value("INTERRUPTED", ErrorCode::kInterrupted, "A rank was told to stop, as by Ctrl-C.")
      .value("INTERNAL", ErrorCode::kInternal, "A fault of Shardkeep's own.");
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object raised = from_error(error);
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    }
  });
}

Observer observer(nb::object progress, nb::object log) {
  Observer result;
  if (!progress.is_none()) {
    result.progress = [held = share(std::move(progress))](const Progress& now) {
      in_python(ErrorCode::kInternal,
                [&] { (*held)(from_text(now.phase), now.bytes, now.total_bytes); });
    };
  }
  result.log = [held = share(std::move(log))](LogLevel level, std::string_view message) {
    in_python(ErrorCode::kInternal, [&] { (*held)(static_cast<int>(level), from_text(message)); });
  };
  return result;
}

void bind_options(nb::module_& module) {
  nb::class_<Observer>(module, "Observer").def(nb::new_(&observer), "progress"_a.none(), "log"_a);
  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(nb::new_([](bool overwrite, bool compress, bool lazy, bool check_replicas,
                       Observer watcher, nb::object on_captured) {
        return SaveOptions{overwrite,
                           compress,
                           lazy,
                           check_replicas,
                           std::move(watcher),
                           [held = share(std::move(on_captured))] {
                             in_python(ErrorCode::kInvalidArgument, [&] { (*held)(); });
                           }};
      }))
      .def_rw("keep_others", &SaveOptions::keep_others);
  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::new_(
          [](bool strict, bool cast, int per_rank, int replicas, Observer watcher, bool complete) {
            return LoadOptions{strict,
                               cast,
                               static_cast<LoadOptions::PerRank>(per_rank),
                               static_cast<LoadOptions::Replicas>(replicas),
                               nullptr,
                               std::move(watcher),
                               complete};
          }))
      .def("rename", [](LoadOptions& options, const nb::dict& keys) {
        for (const auto [stored, asked] : keys) options.rename[to_key(stored)] = to_key(asked);
      });
  nb::class_<LoadReport>(module, "LoadReport")
      .def(nb::init())
      .def("fields", [](const LoadReport& report) { return from_report(report); });
}

std::optional<double> commit_time(const Path& folder) {
  const auto status = storage_by_scheme()->status(resolve_path(folder) / native::kManifestName);
  if (!status || !status->modified) return std::nullopt;
  return std::chrono::duration<double>(status->modified->time_since_epoch()).count();
}

/// The names and limits that the package must have just as the engine does.
void bind_conventions(nb::module_& module) {
  module.attr("SMALL_TENSOR_BYTES") = kSmallTensorBytes;
  module.attr("DRAFT_PREFIX") = from_text(kDraftPrefix);
  module.def("glob_matches", [](const std::string& glob, nb::handle key) {
    return glob_matches(glob, to_key(key).to_string());
  });
  module.def("nearest_key", [](nb::handle wanted, const nb::list& stored) {
    std::vector<Key> keys;
    for (const nb::handle key : stored) keys.push_back(to_key(key));
    return from_key(nearest_key(to_key(wanted).to_string(), keys).value_or(Key()));
  });
  module.def("is_note", [](nb::handle key) { return is_note(to_key(key)); });
  module.def("rank_copies_step",
             [](bool is_buffer) { return RankCopiesKey{{}, is_buffer}.key().steps().back().text; });
  module.def("normal_path", [](const Path& path) { return from_text(normal_path(path).native()); });
  module.def("commit_time", commit_time, nb::call_guard<nb::gil_scoped_release>());
}

nb::object memory(std::optional<int> cuda_device) {
  const MemoryInfo info = memory_info(cuda_device ? Location::cuda(*cuda_device) : Location());
  return nb::make_tuple(info.free, info.total);
}

}  // namespace
}  // namespace shardkeep::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace shardkeep::python;
  nb::set_leak_warnings(false);  // What is stuck in I/O, or was forked, is left alive on purpose.
  module.attr("version") = SHARDKEEP_VERSION;
  bind_errors(module);
  bind_options(module);
  bind_conventions(module);
  bind_state(module);
  bind_session(module);
  bind_manager(module);
  bind_export(module);
  bind_network(module);
  module.def("memory_info", memory, nb::arg().none());
  module.def("print_unreported_failures", shardkeep::UnreportedFailure::print_all);
}
