#include "engine/save/change_check.h"

#include "tensor/sample.h"

namespace shardkeep {

ChangeCheck::ChangeCheck(const Layout& layout, const Outgoing& outgoing, std::uint64_t seed,
                         const ViewReader& reader) {
  for (std::size_t i = outgoing.early_pieces; i < outgoing.parts.size(); ++i) {
    const Part& part = *outgoing.parts[i];
    keys_.push_back(&layout.entries()[part.local].key);
    samples_.push_back(sample_of(layout.view_of(part), wire::digest(seed, samples_.size()).low));
  }
  checksums_ = reader.checksums(samples_);
}

void ChangeCheck::verify(const ViewReader& reader) const {
  const std::vector<std::uint64_t> now = reader.checksums(samples_);
  for (std::size_t i = 0; i < now.size(); ++i) {
    if (now[i] == checksums_[i]) continue;
    fail(ErrorCode::kInvalidArgument,
         "{} was changed before the lazy save had captured it; call wait_staged before changing it",
         quote(*keys_[i]));
  }
}

}  // namespace shardkeep
