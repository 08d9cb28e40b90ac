#include "python/state.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "device/device.h"
#include "python/lent_device.h"
#include "python/splices.h"
#include "python/values.h"

namespace shardkeep::python {
namespace {

/// PyTorch counts F4 in pairs along the last axis.
void unpair(View& view, Placement& placement) {
  if (view.shape.empty() || (view.shape.back() > 1 && view.strides.back() != 1)) {
    fail(ErrorCode::kUnsupported, "packed floats need a last axis that is contiguous");
  }
  for (std::int64_t& stride : view.strides) stride *= 2;
  view.strides.back() = 1;
  for (Dims* dims : {&view.shape, &placement.global_shape, &placement.offset}) {
    if (!dims->empty()) dims->back() *= 2;
  }
}

void add_view(HeldState& held, nb::handle path, View view, std::string_view dtype,
              Placement placement) {
  view.dtype = parse_dtype(dtype).value();
  if (view.dtype == DType::kF4) unpair(view, placement);
  held.state.add(to_key(path), std::move(view), std::move(placement));
}

/// `array` is NumPy's, with any dtype of the right width.
void add(HeldState& held, nb::handle path, const nb::ndarray<nb::ro, nb::device::cpu>& array,
         std::string_view dtype, const Placement& placement) {
  View view = {.data = const_cast<void*>(array.data())};
  for (std::size_t axis = 0; axis < array.ndim(); ++axis) {
    view.shape.push_back(static_cast<std::int64_t>(array.shape(axis)));
    view.strides.push_back(array.stride(axis));
  }
  held.arrays.emplace_back(array);
  add_view(held, path, std::move(view), dtype, placement);
}

void* to_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// `owner` keeps the memory alive.
void add_at(HeldState& held, nb::handle path, nb::handle owner, std::uintptr_t address,
            const Location& location, Dims shape, Dims strides, std::string_view dtype,
            const Placement& placement) {
  held.owners.push_back(nb::borrow(owner));
  add_view(held, path,
           {.data = to_pointer(address),
            .shape = std::move(shape),
            .strides = std::move(strides),
            .location = location},
           dtype, placement);
}

void add_lent(HeldState& held, nb::handle path, nb::handle region, std::int64_t offset, Dims shape,
              Dims strides, std::string_view dtype, const Placement& placement) {
  held.owners.push_back(nb::borrow(region));
  add_view(held, path,
           {.data = nb::cast<const Region&>(region).at(offset),
            .shape = std::move(shape),
            .strides = std::move(strides),
            .location = {kLentMemory}},
           dtype, placement);
}

void set(HeldState& held, nb::handle path, nb::handle object, bool per_rank) {
  const Key key = to_key(path);
  Value value = about([&] { return quote(key); }, [&] { return to_value(object); });
  per_rank ? held.state.set_per_rank(key, std::move(value)) : held.state.set(key, std::move(value));
}

nb::list asked_keys(const HeldState& held) {
  nb::list keys;
  for (const State::Shard& shard : held.state.shards()) keys.append(from_key(shard.key));
  for (const auto& [key, item] : held.state.values()) keys.append(from_key(key));
  return keys;
}

}  // namespace

void bind_state(nb::module_& module) {
  nb::class_<Region>(module, "Region").def(nb::init<std::int64_t, nb::object>());
  nb::class_<Location>(module, "Location")
      .def(nb::init())
      .def_static("cuda", [](int device, std::uintptr_t stream) {
        return Location::cuda(device, to_pointer(stream));
      });
  nb::class_<Placement>(module, "Placement")
      .def("__init__", [](Placement* self, Dims shape, Dims offset, bool padded, bool early) {
        new (self) Placement{std::move(shape), std::move(offset), {}, padded, early};
      });
  nb::class_<HeldState>(module, "State")
      .def(nb::init())
      .def("add", add, nb::arg(), nb::arg().noconvert(), nb::arg(), nb::arg())
      .def("add_at", add_at)
      .def("add_lent", add_lent)
      .def("set", set, nb::arg(), nb::arg().none(), nb::arg())
      .def("mark_as_buffer",
           [](HeldState& held, nb::handle path) { held.state.mark_as_buffer(to_key(path)); })
      .def("splice",
           [](HeldState& held, const nb::list& splices) {
             held.state = spliced(held.state, to_splices(splices));
           })
      .def("asked_keys", asked_keys)
      .def("release_tensors",
           [](HeldState& held) {
             held.arrays.clear();
             held.owners.clear();
           })
      .def("value", [](const HeldState& held, nb::handle path) {
        return from_value(held.state.value(to_key(path)));
      });
}

}  // namespace shardkeep::python
