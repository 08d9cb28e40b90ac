#include "engine/load/opening.h"

#include "formats/checkpoint.h"

namespace shardkeep {

Inventory Opening::take_inventory(const Path& path) {
  Call call = describe_call("load", {}, path);
  call.options = ", beginning with its keys";
  group_.open(call);
  open({});
  PacketMap<Record> own;
  for (const Record& record : bucket_.records) {
    if (record.zone) continue;
    own.post(router_.address_at(ranks_ - 1, RecordName(record).digest()),
             {record.entry.without_runs()});
  }
  Inventory inventory = {manifest_.save_id, {}};
  for (auto& [address, record] : router_.deliver(std::move(own))) {
    inventory.entries.push_back(std::move(record.entry));
  }
  return group_.broadcast(inventory, ranks_ - 1);
}

void Opening::open(const std::optional<std::string>& version) {
  group_.run("reading the manifest", step(&Opening::identify, is_coordinator()));
  manifest_ = group_.broadcast(manifest_, 0);
  if (version) group_.attempt([&] { expect(*version); }, ProcessGroup::Blame::kNobody);
  if (is_foreign()) {
    group_.run("reading the index", step(&Opening::read_foreign_index, !is_coordinator()));
    return;
  }
  std::uint64_t index_bytes = 0;
  for (const native::IndexPart& part : manifest_.index) index_bytes += part.length;
  owners_ = Owners(ranks_, index_bytes);
  group_.run("reading the index", step(&Opening::read_index, owners_.owner_at(rank_).has_value()));
}

void Opening::expect(const std::string& version) const {
  if (version == manifest_.save_id) return;
  fail(ErrorCode::kReplaced, "{} was replaced while it was being read", quote(folder_));
}

void Opening::identify(Monitor& /*monitor*/) {
  if (detect_format(storage(), folder_) == Format::kShardkeep) {
    manifest_ = native::read_manifest(storage(), folder_);
  } else {
    manifest_.save_id = open_foreign();
  }
}

void Opening::read_index(Monitor& /*monitor*/) {
  const int owner = owners_.owner_at(rank_).value_or(0);
  bucket_ = native::read_bucket(storage(), folder_, manifest_, owners_, owner);
}

void Opening::read_foreign_index(Monitor& /*monitor*/) { expect(open_foreign()); }

// No other format has an index that can be read in parts, so each rank reads all of it.
std::string Opening::open_foreign() {
  Checkpoint checkpoint = open_checkpoint(storage(), folder_);
  // One process that names the file may mean just that. Several would all get the same rank's.
  if (ranks_ > 1 && !checkpoint.only_one_ranks.empty())
    fail(ErrorCode::kUnsupported, "{}", checkpoint.only_one_ranks);
  reader_ = std::move(checkpoint.reader);
  std::vector<Record> records;
  std::uint64_t index_bytes = 0;
  for (auto& [key, entry] : checkpoint.entries) {
    entry.tied_to.reset();  // It has its runs.
    index_bytes += records.emplace_back(Record{std::move(entry)}).stored_bytes();
  }
  const Digest digest = wire::digest(records);
  owners_ = Owners(ranks_, index_bytes);
  std::erase_if(records, [&](const Record& record) {
    return owners_.rank_for(RecordName(record).route_hash()) != rank_;
  });
  bucket_.records = std::move(records);
  return fmt::format("{:016x}{:016x}", digest.high, digest.low);
}

}  // namespace shardkeep
