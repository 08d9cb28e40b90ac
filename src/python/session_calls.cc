#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <map>

#include "engine/load/retry.h"
#include "python/calls.h"
#include "python/values.h"
#include "tensor/packing.h"

namespace shardkeep::python {
namespace {

using namespace nb::literals;

nb::object take_inventory(Session& session, const Path& path, const nb::list& claimed) {
  std::vector<Key> claims;
  const auto error = error_from([&] {
    for (const nb::handle key : claimed) claims.push_back(to_key(key));
  });
  if (error) claims = {Key()};  // The load will refuse that key, on all ranks.
  session.attempt = {};
  const Inventory found =
      session.call([&](Engine& engine) { return engine.take_inventory(path, claims); });
  nb::list entries;
  std::map<DType, nb::object> codes;
  std::map<Dims, nb::object> shapes;  // Entries share these lists, which nobody changes.
  for (const Entry& entry : found.entries) {
    nb::object& code = codes[entry.dtype];
    nb::object& shape = shapes[entry.shape];
    if (!code) code = from_text(to_string(entry.dtype));
    if (!shape) shape = nb::cast(entry.shape);
    entries.append(nb::make_tuple(from_key(entry.key), static_cast<int>(entry.kind), code, shape));
  }
  return nb::make_tuple(found.version, entries, found.is_whole);
}

std::uint64_t sum(Session& session, std::uint64_t number) {
  session.call([&](Engine& engine) {
    engine.communicate([&](ProcessGroup& group) { number = group.sum(number); });
  });
  return number;
}

std::string from_first_rank(Session& session, std::string text) {
  session.call([&](Engine& engine) {
    engine.communicate([&](ProcessGroup& group) { text = group.broadcast(text, 0); });
  });
  return text;
}

/// The bytes, dtype and shape of a dense view that owns its memory, or None on the other ranks.
nb::object from_gathered(const View* view) {
  if (view == nullptr) return nb::none();
  const nb::capsule owner(new std::shared_ptr<void>(view->owner), [](void* held) noexcept {
    delete static_cast<std::shared_ptr<void>*>(held);
  });
  const auto bytes = static_cast<std::size_t>(byte_size(view->dtype, view->shape));
  return nb::make_tuple(nb::ndarray<nb::numpy, std::uint8_t>(view->data, {bytes}, owner),
                        from_text(to_string(view->dtype)), view->shape);
}

nb::object gather(Session& session, const HeldState& held, int root) {
  const GatheredTensors all =
      session.call([&](Engine& engine) { return engine.gather(held.state, {root}); });
  return from_gathered(all.tensors.empty() ? nullptr : &all.tensors.begin()->second);
}

nb::object gather_batches(Session& session, const HeldState& held, int root) {
  const View& batch = held.state.shards().at(0).view;
  const GatheredBatches all =
      session.call([&](Engine& engine) { return engine.gather_batches(batch, {root}); });
  return from_gathered(all.lengths.empty() ? nullptr : &all.tensor);
}

}  // namespace

void bind_session(nb::module_& module) {
  nb::class_<PendingSave>(module, "PendingSave")
      .def("done", &PendingSave::done)
      .def("wait_staged", &PendingSave::wait_staged)
      .def("finish", &PendingSave::finish)
      .def("wait", [](PendingSave& save) { return from_report(save.wait()); });

  nb::class_<LoadRetry>(module, "LoadRetry")
      .def(nb::new_([] { return LoadRetry(LoadRetry::Source::kPath); }))
      .def("allows", [](LoadRetry& retry, ErrorCode code, const Session& session) {
        return retry.allows(code, session.attempt.modified);
      });

  nb::class_<Session>(module, "Session")
      .def(
          "__init__",
          [](Session* self, nb::object gloo, std::size_t staging_bytes, int threads,
             std::int64_t timeout_ms) {
            new (self) Session(std::move(gloo), {staging_bytes, threads, Duration(timeout_ms)});
          },
          "gloo"_a.none(), "staging_bytes"_a, "threads"_a, "timeout_ms"_a)
      .def("set_limits",
           [](Session& session, std::size_t staging_bytes, std::int64_t timeout_ms) {
             session.call(
                 [&](Engine& engine) { engine.set_limits(staging_bytes, Duration(timeout_ms)); });
           })
      .def("sum", sum)
      .def("from_first_rank", from_first_rank)
      .def("all", &Session::all)
      .def("resume",
           [](Session& session) { session.call([](Engine& engine) { engine.resume(); }); })
      .def("hurry", &Session::hurry)
      .def("end_call", &Session::end_call)
      .def(
          "agree",
          [](Session& session, const std::string& action, nb::handle raised) {
            const auto error = raised.is_none() ? std::nullopt : std::optional(to_error(raised));
            session.call([&](Engine& engine) { engine.agree(action, error); });
          },
          "action"_a, "error"_a.none())
      .def("save",
           [](Session& session, HeldState& held, const Path& path, const SaveOptions& options) {
             return from_report(session.call(
                 [&](Engine& engine) { return engine.save(held.state, path, options); }));
           })
      .def("save_async",
           [](Session& session, HeldState& held, const Path& path, const SaveOptions& options) {
             return start_save(session, held, options, [&](Engine& engine) {
               return engine.save_async(held.state, path, options);
             });
           })
      .def("take_inventory", take_inventory)
      .def("load",
           [](Session& session, HeldState& held, const Path& path, const LoadOptions& options,
              const std::string& version) {
             return session.call([&](Engine& engine) {
               return engine.load_once(held.state, path, options, version, session.attempt);
             });
           })
      .def("gather", gather)
      .def("gather_batches", gather_batches)
      .def("release",
           [](Session& session) { session.call([](Engine& engine) { engine.release(); }); });
}

}  // namespace shardkeep::python
