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

/// It outlives its Manager, so that the last step is uploaded when the process ends, and not at
/// whatever moment the Manager is collected.
struct BoundTiers {
  std::shared_ptr<Tiers> tiers;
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
        fields["lost_steps"] = report.lost_steps;
        return fields;
      });

  nb::class_<BoundTiers>(module, "Tiers").def("close", [](BoundTiers& self, bool finishes) {
    const nb::gil_scoped_release release;
    self.tiers->close(finishes, [] {
      const nb::gil_scoped_acquire acquire;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
  });

  nb::class_<BoundManager>(module, "Manager")
      .def(
          "__init__",
          [](BoundManager* self, Session& session, const Path& root, int keep,
             std::int64_t keep_every, std::vector<int> signals, int keep_best, int best,
             bool incremental, const std::optional<Path>& local, int copies,
             std::int64_t upload_every) {
            new (self) BoundManager(session, root,
                                    {keep, keep_every, std::move(signals), keep_best,
                                     static_cast<ManagerOptions::Best>(best), incremental,
                                     local.value_or(""), copies, upload_every});
          },
          "session"_a, "root"_a, "keep"_a, "keep_every"_a, "signals"_a, "keep_best"_a, "best"_a,
          "incremental"_a, "local"_a.none(), "copies"_a, "upload_every"_a, nb::keep_alive<1, 2>())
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
      .def("abandon_after",
           [](BoundManager& self, std::int64_t step) {
             self.call([&](ManagerImpl& steps) { steps.abandon_after(step); });
           })
      .def("upload_latest",
           [](BoundManager& self) { self.call([](ManagerImpl& steps) { steps.upload_latest(); }); })
      .def(
          "wait_uploaded",
          [](BoundManager& self) {
            return from_report(self.call([](ManagerImpl& steps) { return steps.wait_uploaded(); }));
          })
      .def("tiers", [](BoundManager& self) { return BoundTiers{self.steps->tiers()}; })
      .def("path_of",
           [](BoundManager& self, std::int64_t step) { return self.steps->path_of(step); });
}

}  // namespace shardkeep::python
