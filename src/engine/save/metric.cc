#include "engine/save/metric.h"

namespace shardkeep {
namespace {

struct Mean {
  static auto fields(auto& self) { return std::tie(self.value, self.count); }
  void merge(const Mean& later) {
    count += later.count;
    const double share = static_cast<double>(later.count) / count;
    if (later.value != value) value = (1 - share) * value + share * later.value;
  }

  double value = 0;
  int count = 1;
};

}  // namespace

std::optional<double> mean_metric(std::optional<double> own, const Router& router) {
  PacketMap<Mean> means;
  if (own) means.post(router.address_at(0, {}), {*own});
  means = router.deliver(std::move(means));
  return means.empty() ? std::nullopt : std::optional(means.begin()->second.value);
}

}  // namespace shardkeep
