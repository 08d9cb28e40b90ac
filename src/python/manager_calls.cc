#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "engine/manager/restoration.h"
#include "python/calls.h"
#include "python/values.h"

namespace shardkeep::python {
namespace {

using namespace nb::literals;

/// The engine's Manager, with the Session that its calls go through.
struct BoundManager {
  BoundManager(Session& used, const Path& root, const ManagerOptions& options) : session(used) {
    session.call([&](Engine&) {
      steps.emplace([this]() -> Engine& { return session.engine(); }, root, options);
    });
  }

  template <typename Work>
  auto call(const Work& work) {
    return session.call([&](Engine&) { return work(*steps); });
  }

  Session& session;
  std::optional<ManagerImpl> steps;
};

struct Restoring {
  Session& session;
  Restoration restoration;
};

}  // namespace

void bind_manager(nb::module_& module) {
  nb::class_<Restoring>(module, "Restoration")
      .def("next",
           [](Restoring& self) {
             return self.session.call([&](Engine&) { return self.restoration.next(); });
           })
      .def("path", [](const Restoring& self) { return self.restoration.path(); })
      .def("failed",
           [](Restoring& self, nb::handle error) {
             self.restoration.failed(to_error(error), self.session.attempt);
           })
      .def("finish", [](Restoring& self, const LoadReport& loaded) {
        const RestoreReport report =
            self.session.call([&](Engine&) { return self.restoration.finish(loaded); });
        nb::dict fields = from_report(report);
        fields["step"] = report.step;
        fields["damaged_steps"] = report.damaged_steps;
        return fields;
      });

  nb::class_<BoundManager>(module, "Manager")
      .def(
          "__init__",
          [](BoundManager* self, Session& session, const Path& root, int keep,
             std::int64_t keep_every, std::vector<int> signals, int keep_best, int best,
             bool incremental) {
            new (self) BoundManager(session, root,
                                    {keep, keep_every, std::move(signals), keep_best,
                                     static_cast<ManagerOptions::Best>(best), incremental});
          },
          nb::keep_alive<1, 2>())
      .def(
          "save",
          [](BoundManager& self, HeldState& held, std::int64_t step, const SaveOptions& options,
             std::optional<double> metric) {
            return from_report(self.call(
                [&](ManagerImpl& steps) { return steps.save(step, held.state, options, metric); }));
          },
          "state"_a, "step"_a, "options"_a, "metric"_a.none())
      .def(
          "save_async",
          [](BoundManager& self, HeldState& held, std::int64_t step, const SaveOptions& options,
             std::optional<double> metric) {
            return start_save(self.session, held, options, [&](Engine&) {
              return self.steps->save_async(step, held.state, options, metric);
            });
          },
          "state"_a, "step"_a, "options"_a, "metric"_a.none())
      .def(
          "restoration",
          [](BoundManager& self, std::optional<std::int64_t> step, bool fall_back,
             LoadOptions load) {
            return Restoring{self.session, {*self.steps, {step, fall_back, std::move(load)}}};
          },
          "step"_a.none(), "fall_back"_a, "options"_a, nb::keep_alive<0, 1>())
      .def("steps",
           [](BoundManager& self) {
             return self.call([](ManagerImpl& steps) { return steps.steps(); });
           })
      .def("metrics",
           [](BoundManager& self) {
             return self.call([](ManagerImpl& steps) { return steps.metrics(); });
           })
      .def("best",
           [](BoundManager& self) {
             return self.call([](ManagerImpl& steps) { return steps.best(); });
           })
      .def("sweep",
           [](BoundManager& self) {
             const SweepReport swept = self.call([](ManagerImpl& steps) { return steps.sweep(); });
             return nb::make_tuple(swept.files, swept.bytes, swept.warnings);
           })
      .def("save_requested",
           [](BoundManager& self) {
             return self.call([](ManagerImpl& steps) { return steps.save_requested(); });
           })
      .def("path_of",
           [](BoundManager& self, std::int64_t step) { return self.steps->path_of(step); });
}

}  // namespace shardkeep::python
