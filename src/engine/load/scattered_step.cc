#include "engine/load/scattered_step.h"

namespace shardkeep {
namespace {

struct CopyHolders {
  static auto fields(auto& self) { return std::tie(self.all); }
  void merge(const CopyHolders& later) {
    all.insert(all.end(), later.all.begin(), later.all.end());
  }

  std::vector<CopyHolder> all;
};

}  // namespace

ScatteredStep::Copy* ScatteredStep::find(const std::string& name) {
  const auto found = std::ranges::find(
      held, name, [&](const Copy& copy) { return copy.file.name_in(manifest.save_id); });
  return found == held.end() ? nullptr : &*found;
}

std::vector<std::vector<CopyHolder>> find_holders(const ScatteredStep& step,
                                                  const std::vector<native::StepFile>& files,
                                                  const Router& router) {
  std::vector<Packet<CopyHolders>> packets;
  packets.reserve(files.size() + step.held.size());
  for (const native::StepFile& file : files)
    packets.push_back({wire::digest(file.is_index, file.id), {}});
  for (const ScatteredStep::Copy& copy : step.held) {
    if (!copy.is_good()) continue;
    const CopyHolder own = {router.peers().rank(), step.node};
    packets.push_back({wire::digest(copy.file.is_index, copy.file.id), {{own}}});
  }
  std::vector<std::vector<CopyHolder>> holders;
  for (Reduced<CopyHolders>& found : router.reduce_by_key(std::move(packets)))
    holders.push_back(std::move(found.total.all));
  holders.resize(files.size());
  return holders;
}

bool may_be_of_one_copy(const Error& error) {
  const ErrorCode code = error.code();
  return error.rank() && !error.file().empty() &&
         (code == ErrorCode::kCorrupt || code == ErrorCode::kReplaced ||
          code == ErrorCode::kStorage);
}

}  // namespace shardkeep
