#pragma once

// The engine's threads call into Python, so nothing may wait for them while it holds the GIL.

#include <nanobind/nanobind.h>

#include <memory>

#include "base/errors.h"

namespace shardkeep::python {

namespace nb = nanobind;

/// A Python object that any thread may copy and drop.
using Shared = std::shared_ptr<nb::object>;

inline Shared share(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* held) {
            if (nb::is_alive()) {
              const nb::gil_scoped_acquire gil;
              held->reset();
            }
            held->release();
            delete held;
          }};
}

/// Runs `work` with the GIL, from any thread. A Python exception becomes an Error with `code`.
template <typename Work>
auto in_python(ErrorCode code, const Work& work) {
  const nb::gil_scoped_acquire gil;
  try {
    return work();
  } catch (const nb::python_error& error) {
    const nb::str text(error.value());
    fail(code, "{}", nb::len(text) > 0 ? text.c_str() : nb::type_name(error.type()).c_str());
  }
}

/// A view for Python of memory that outlives its use there.
inline nb::object lend_memory(const std::byte* data, std::size_t size) {
  static char nothing = 0;
  char* start = size > 0 ? reinterpret_cast<char*>(const_cast<std::byte*>(data)) : &nothing;
  return nb::steal(PyMemoryView_FromMemory(start, static_cast<Py_ssize_t>(size), PyBUF_WRITE));
}

}  // namespace shardkeep::python
