#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

namespace shardkeep::test {

/// Runs `body` once with each instruction set that this CPU and this build both have.
template <typename Body>
void for_each_instruction_set(const Body& body) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace shardkeep::test
