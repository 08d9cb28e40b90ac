#include "engine/load/opening.h"

#include <map>

#include "formats/dcp/reader.h"

namespace shardkeep {
namespace {

/// A rank reads its files one after another, so it needs few footers at a time.
constexpr std::int64_t kCacheBytes = 512 << 10;

/// There, a footer or a page that is lost from the cache costs a round trip.
constexpr std::int64_t kRemoteCacheBytes = 8 << 20;

}  // namespace

void Opening::read_from(std::shared_ptr<ScatteredStep> step) {
  scattered_ = std::make_unique<ScatteredStorage>(std::move(step), group_, workspace_);
}

void Opening::begin(Call call) {
  if (scattered_) call.options += ", from the local tier";
  if (scattered_ && !call.error) call.error = error_from([&] { provide_pool(); });
  group_.open(call);
}

Staging Opening::staging_to_read(Staging all) const {
  if (scattered_) all.memory = all.memory.subspan(PeerReads::room_in(*workspace_));
  return all;
}

void Opening::let_go() noexcept {
  Operation::let_go();
  if (scattered_ && scattered_->has_spoilt_pool()) workspace_->abandon_pool();
}

bool Opening::pass_over(const Error& error) { return scattered_->pass_over(error, group_); }

native::FileTable Opening::describe_files(const Path& path, const std::set<std::uint64_t>& ids) {
  Call call = describe_call("load", {}, path);
  call.options = ", for the list of its files";
  begin(call);
  open({});
  return look_up_files(ids);
}

Inventory Opening::take_inventory(const Path& path, const std::vector<Key>& claims) {
  Call call = describe_call("load", {}, path);
  call.options = ", beginning with its keys";
  begin(call);
  open({});
  std::vector<Entry> held;
  held.reserve(records_.size());
  for (Record& record : std::exchange(records_, {})) {
    record.entry.runs = std::vector<Run>();
    if (!record.zone) held.push_back(std::move(record.entry));
  }
  Inventory inventory = share_inventory(std::move(held), claims, router_);
  inventory.version = manifest_.save_id;
  return inventory;
}

void Opening::open(const std::optional<std::string>& version) {
  if (scattered_) {
    folder_ = scattered_->step().folder;
    manifest_ = scattered_->step().manifest;
  } else {
    group_.run("reading the manifest", step(&Opening::identify, is_coordinator()));
    manifest_ = group_.broadcast(manifest_, 0);
  }
  if (manifest_.index.empty()) format_ = group_.broadcast(format_, 0);
  if (format_ == Format::kDcp) open_dcp();
  if (version) group_.attempt([&] { expect(*version); }, ProcessGroup::Blame::kNobody);
  if (format_ == Format::kShardkeep) {
    open_native();
  } else if (format_ != Format::kDcp) {
    group_.run("reading the index", step(&Opening::read_foreign_index, !is_coordinator()));
  }
}

void Opening::open_native() {
  std::uint64_t index_bytes = 0;
  for (const native::IndexPart& part : manifest_.index) index_bytes += part.length;
  owners_ = Owners(ranks_, index_bytes);
  if (scattered_) {
    std::vector<ScatteredStorage::Wanted> parts;
    const int count = static_cast<int>(manifest_.index.size());
    const auto [first, last] = owners_.parts_for(owners_.owner_at(rank_).value_or(0), count);
    for (int part = first; is_owner() && part < last; ++part)
      parts.push_back({native::StepFile::of(part, manifest_.index[part])});
    scattered_->locate(parts, router_, group_);
  }
  group_.run("reading the index", step(&Opening::read_index, is_owner()));
}

void Opening::open_dcp() {
  owners_ = Owners::few(ranks_);
  group_.run("reading the index", step(&Opening::read_dcp_metadata));
  const std::string version = group_.broadcast(manifest_.save_id, ranks_ - 1);
  if (!is_owner()) manifest_.save_id = version;
  group_.attempt([&] { expect(version); });
}

void Opening::expect(const std::string& version) const {
  if (version == manifest_.save_id) return;
  fail(ErrorCode::kReplaced, "{} was replaced while it was being read", quote(folder_));
}

void Opening::identify(Monitor& /*monitor*/) {
  if (auto guessed = native::guess_manifest(storage(), folder_)) {
    manifest_ = *std::move(guessed);
    return;
  }
  format_ = detect_format(storage(), folder_);
  if (format_ == Format::kShardkeep) {
    manifest_ = native::read_manifest(storage(), folder_);
  } else if (format_ != Format::kDcp) {
    adopt(open_checkpoint(storage(), folder_));
  }
}

void Opening::read_index(Monitor& /*monitor*/) {
  const int owner = owners_.owner_at(rank_).value_or(0);
  native::Index bucket = native::read_bucket(files(), folder_, manifest_, owners_, owner);
  records_ = std::move(bucket.records);
  owned_files_ = about([] { return "its index is damaged"; },
                       [&] { return native::table_of(std::move(bucket.files)); });
}

void Opening::read_dcp_metadata(Monitor& /*monitor*/) {
  if (is_owner()) {
    adopt(dcp::open(storage(), folder_));
  } else {
    reader_ = dcp::open_without_metadata(storage(), folder_);
  }
}

// The index of these formats is in the data files, and does not grow with any job. They may have no
// checksums, so a rank can trust only the one in the very file that it has open.
void Opening::read_foreign_index(Monitor& /*monitor*/) {
  const std::string version = manifest_.save_id;
  adopt(open_checkpoint(storage(), folder_));
  expect(version);
}

void Opening::adopt(Checkpoint checkpoint) {
  // One process that names the file may mean just that. Several would all get the same rank's.
  if (ranks_ > 1 && !checkpoint.only_one_ranks.empty())
    fail(ErrorCode::kUnsupported, "{}", checkpoint.only_one_ranks);
  reader_ = std::move(checkpoint.reader);
  std::uint64_t index_bytes = 0;
  for (auto& [key, entry] : checkpoint.entries) {
    entry.tied_to.reset();  // It has its runs.
    index_bytes += records_.emplace_back(Record{std::move(entry)}).stored_bytes();
  }
  const Digest digest = wire::digest(records_);
  manifest_.save_id = fmt::format("{:016x}{:016x}", digest.high, digest.low);
  if (format_ != Format::kDcp) owners_ = Owners(ranks_, index_bytes);
  std::erase_if(records_, [&](const Record& record) {
    return owners_.rank_for(RecordName(record).route_hash()) != rank_;
  });
}

void Opening::open_data(std::vector<Reading>& readings) {
  if (format_ == Format::kShardkeep) fetch_file_table(readings);
  if (format_ == Format::kDcp) fetch_locators(readings);
}

native::FileTable Opening::look_up_files(const std::set<std::uint64_t>& ids) {
  std::vector<Address> addresses;
  addresses.reserve(ids.size());
  for (const std::uint64_t id : ids) {
    addresses.push_back(router_.address_at(owners_.rank_for(route_hash(id)), {0, id}));
  }
  const auto find_row = [&](const Address& address) {
    const auto row = owned_files_.find(address.low);
    return row == owned_files_.end() ? std::nullopt : std::optional(row->second);
  };
  native::FileTable table;
  for (const auto& row : router_.look_up(addresses, find_row)) {
    if (row) table.emplace(row->id, *row);  // If not, the reader says so.
  }
  return table;
}

void Opening::fetch_file_table(const std::vector<Reading>& readings) {
  std::set<std::uint64_t> ids;
  std::map<std::uint64_t, std::int64_t> elements;
  for (const Reading& reading : readings) {
    for (const Reading::Read& read : reading.reads) {
      ids.insert(read.piece.file);
      if (scattered_) elements[read.piece.file] += volume(read.piece.box.extent);
    }
  }
  native::FileTable table = look_up_files(ids);
  if (scattered_) {
    std::vector<ScatteredStorage::Wanted> wanted;
    for (const auto& [id, row] : table) wanted.push_back({native::StepFile::of(row), elements[id]});
    scattered_->locate(wanted, router_, group_);
  }
  const std::int64_t cache = files().profile(folder_).is_remote ? kRemoteCacheBytes : kCacheBytes;
  reader_ = workspace_->open_data(files(), folder_, manifest_.save_id, std::move(table), cache);
}

void Opening::fetch_locators(std::vector<Reading>& readings) {
  std::vector<Piece*> pieces;
  std::vector<Packet<Sole<Piece>>> questions;
  for (Reading& reading : is_owner() ? std::span<Reading>() : readings) {
    for (auto& [piece, targets] : reading.reads) {
      const Digest name = wire::digest(piece.file, piece.ordinal);
      pieces.push_back(&piece);
      questions.push_back({router_.address_at(owners_.rank_for(name.low), name),
                           {{{}, piece.file, piece.ordinal}}});
    }
  }
  const std::vector<std::string> locators = router_.ask(
      questions,
      [&](const Address&, const Sole<Piece>& piece) {
        return dcp::locator_of(*reader_, piece.item);
      },
      [](const std::string& locator, const Sole<Piece>&) { return locator; });
  group_.attempt([&] {
    for (std::size_t i = 0; i < pieces.size(); ++i)
      *pieces[i] = dcp::learn(*reader_, *pieces[i], locators[i]);
  });
}

}  // namespace shardkeep
