#pragma once

// The collective calls, as the classes Session, PendingSave, Manager and Restoration.

#include "python/session.h"
#include "python/state.h"

namespace shardkeep::python {

/// Only a lazy save reads tensors after its call.
template <typename Start>
PendingSave start_save(Session& session, HeldState& held, const SaveOptions& options,
                       const Start& start) {
  Saving saving = session.call(start);
  return {nb::find(session), options.lazy ? nb::find(held) : nb::none(), std::move(saving)};
}

void bind_session(nb::module_& module);
void bind_manager(nb::module_& module);
void bind_export(nb::module_& module);

}  // namespace shardkeep::python
