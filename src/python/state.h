#pragma once

#include <nanobind/ndarray.h>

#include <vector>

#include "python/gil.h"
#include "shardkeep/state.h"

namespace shardkeep::python {

/// A State, and what keeps its tensors alive. The views own nothing, so that Python decides when
/// the tensors may go, and no thread of the engine needs the GIL to drop one.
struct HeldState {
  State state;
  std::vector<nb::ndarray<nb::ro>> arrays;
  std::vector<nb::object> owners;
};

void bind_state(nb::module_& module);

}  // namespace shardkeep::python
