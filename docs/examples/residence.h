#pragma once

// Where the state that gets saved and loaded lives. example-train has on_host.cc, and
// example-train-cuda has on_gpu.cc.

#include <shardkeep/view.h>

#include <vector>

/// A view of the resident form of `buffer`, from element `start`.
shardkeep::View resident_view(std::vector<float>& buffer, std::int64_t start,
                              const shardkeep::Dims& shape);

/// After `buffer` has changed, and after its resident form has.
void update_resident(std::vector<float>& buffer);
void update_from_resident(std::vector<float>& buffer);
