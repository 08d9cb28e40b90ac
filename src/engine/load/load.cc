#include "engine/load/load.h"

#include <algorithm>
#include <set>

#include "codec/value_codec.h"
#include "device/transfer.h"
#include "engine/load/tie_check.h"
#include "plan/reserved_keys.h"

namespace shardkeep {
namespace {

/// For less, it is not worth asking how much memory is free.
constexpr std::int64_t kSurelyFits = 32 << 20;

std::string describe(const LoadOptions& options) {
  std::string text;
  if (!options.strict) text += ", not strictly";
  if (!options.cast) text += ", with no casts";
  if (options.per_rank == LoadOptions::PerRank::kOwnOrSkip) text += ", with per_rank kOwnOrSkip";
  if (options.per_rank == LoadOptions::PerRank::kAll) text += ", with per_rank kAll";
  if (options.per_rank == LoadOptions::PerRank::kFirst) text += ", with per_rank kFirst";
  if (options.replicas == LoadOptions::Replicas::kReadOnce) text += ", reading once";
  if (options.transport) text += ", with a transport";
  return text;
}

}  // namespace

LoadReport Load::run(State& asked, const Path& path, const std::optional<std::string>& version) {
  const auto bad_rename = error_from([&] {
    if (!options_.rename.empty()) renaming_.emplace(asked, options_.rename);
  });
  State& state = renaming_ ? renaming_->stored() : asked;
  Call call = describe_call("load", state, path);
  if (bad_rename) call.error = bad_rename;
  const bool is_auto = options_.replicas == LoadOptions::Replicas::kAuto;
  choose_replicas();
  call.options = describe(options_);
  if (!call.error) {
    call.error = error_from([&] {
      prepare_destinations();
      provide_pool(0, storage().profile(folder_).request_bytes);
    });
  }
  begin(call);
  if (is_auto && ranks_ > 1 && is_remote()) options_.replicas = LoadOptions::Replicas::kReadOnce;

  open(version);
  open_directory();
  turn_to_own_copies(state);
  plan(options_, own_copies_ ? own_copies_->findings() : Findings());
  if (renaming_) restore_names(findings_.missing, options_.rename);
  check_findings(asked);
  open_data(readings_);
  chunk_exchange_ = ChunkExchange(is_remote());
  group_.run("opening the data", step(&Load::check_files));
  if (shares_chunks()) chunk_exchange_.plan(fetches_, router_, group_, workspace_->staging(false));

  modified_ = true;
  try {
    fill_destinations();
  } catch (const Error& error) {
    fail(error.code(), "{}{}", error, kModified);
  }
  set_values(state);
  if (own_copies_) own_copies_->set_values(state);
  if (renaming_) renaming_->set_values(asked);
  if (scattered_) {
    for (const std::string& warning : scattered_->step().warnings) recorder_.warn(warning);
  }
  return {recorder_.finish(), std::move(findings_.missing), std::move(findings_.unused),
          std::move(findings_.cast), std::move(findings_.padded)};
}

bool Load::is_remote() const {
  return scattered_ ? scattered_->step().has_peers : storage().profile(folder_).is_remote;
}

// On one host the page cache already reads each byte once, and hands it on faster than we can.
void Load::choose_replicas() {
  using Replicas = LoadOptions::Replicas;
  if (options_.replicas != Replicas::kAuto) return;
  const bool once = options_.transport || group_.communicator().ranks_on_host() < ranks_;
  options_.replicas = once ? Replicas::kReadOnce : Replicas::kReadEach;
}

void Load::fill_destinations() {
  const ProcessGroup::Outcome read =
      run_phase("read", bytes_to_read_, "reading its data", step(&Load::read_data));
  recorder_.report.bytes = read.bytes;
  recorder_.report.slowest_rank = read.slowest_rank;
  recorder_.report.pool_peak = pool_peak_;
  if (options_.replicas != LoadOptions::Replicas::kReadOnce) return;

  share_chunks();
  replica_exchange_->pass_on(group_, *workspace_, recorder_);
  if (!options_.transport) return;
  broadcasting_ = true;
  try {
    run_phase("broadcast", replica_exchange_->broadcast_bytes(), "broadcasting",
              step(&Load::broadcast_data));
  } catch (const Error& error) {
    fail(error.code(), "{}; abort the NCCL communicator before using or freeing the tensors",
         error);
  }
}

bool Load::shares_chunks() const {
  return ranks_ > 1 && options_.replicas == LoadOptions::Replicas::kReadOnce;
}

void Load::share_chunks() {
  if (chunk_exchange_.rounds().empty()) return;
  std::int64_t total = 0;
  for (const auto& round : chunk_exchange_.rounds()) total += round.flows.bytes();
  recorder_.enter("share chunks", total);
  std::int64_t moved = 0;
  for (auto& [fetches, flows] : chunk_exchange_.rounds()) {
    fetches_ = std::move(fetches);
    recorder_.report.bytes +=
        group_.run("reading for other ranks", step(&Load::read_shared_chunks)).bytes;
    move_flows(flows, group_, *workspace_, recorder_, moved);
    moved += flows.bytes();
  }
}

// A broadcast that has lost a member never ends until its communicator is aborted.
void Load::let_go() noexcept {
  if (broadcasting_) {
    workspace_->devices().leave_unsettled();
  } else {
    Opening::let_go();
  }
}

void Load::broadcast_data(Monitor& monitor) {
  replica_exchange_->broadcast(workspace_->devices(), monitor);
}

void Load::check_destinations() const {
  for (const LocalEntry& local : layout().entries()) {
    for (const View& view : layout().views(local)) {
      if (!may_overlap_itself(view)) continue;
      fail(ErrorCode::kInvalidArgument,
           "{}: a view of shape {} with strides {} has elements that share memory, so nothing can "
           "be loaded into it",
           quote(local.key), to_string(view.shape), to_string(view.strides));
    }
  }
}

void Load::open_directory() {
  group_.attempt([&] {
    about([] { return "its index is damaged"; },
          [&] { directory_.emplace(router_, owners_, std::move(records_)); });
  });
}

/// If a key differed between the saving ranks, the layout becomes that of what is left to load once
/// this rank has its own copy. No destination changes yet.
void Load::turn_to_own_copies(const State& state) {
  PacketMap<Sole<Entry>> held;
  for (Entry& entry : directory_->rank_copies()) {
    const Address address = RecordName(entry.key).digest();
    held.post(address, {std::move(entry)});
  }
  std::vector<Entry> stored;
  for (auto& [entry] : router_.share_all(std::move(held))) stored.push_back(std::move(entry));
  if (stored.empty()) return;

  group_.attempt([&] { own_copies_.emplace(stored, layout(), options_, rank_, ranks_); },
                 ProcessGroup::Blame::kNobody);
  std::vector<Directory::Question> questions;  // So that they count as used.
  for (const Key& key : own_copies_->keys()) questions.push_back({RecordName(key)});
  directory_->ask(std::move(questions));
  load_values(own_copies_->own, LoadOptions::PerRank::kOwn);
  load_values(own_copies_->all, LoadOptions::PerRank::kAll);
  group_.attempt([&] {
    take_in(own_copies_->remainder(state));
    prepare_destinations();
  });
}

void Load::load_values(State& values, LoadOptions::PerRank per_rank) {
  if (group_.sum(values.values().size()) == 0) return;
  group_.attempt([&] {
    take_in(values);
    prepare_destinations();
  });
  plan({.per_rank = per_rank, .replicas = LoadOptions::Replicas::kReadEach}, {});
  open_data(readings_);
  group_.run("reading what differed between the ranks", step(&Load::read_values));
  set_values(values);
  fetches_.clear();
  bytes_to_read_ = 0;
}

void Load::prepare_destinations() {
  check_destinations();
  replica_exchange_ =
      std::make_unique<ReplicaExchange>(rank_, ranks_, options_.transport, layout());
}

void Load::plan(const LoadOptions& options, const Findings& known) {
  LoadPlan plan = plan_load(layout(), options, known, replica_exchange_->transport_group(),
                            *directory_, router_);
  per_rank_ = options.per_rank;
  readings_ = std::move(plan.readings);
  has_found_ = plan.has_found;
  group_.attempt([&] { replica_exchange_->adopt(std::move(plan.shared)); });
  findings_ = group_.broadcast(plan.findings, ranks_ - 1);
}

/// The mismatches that are not about a key which is asked for.
void Load::check_findings(const State& asked) {
  directory_.reset();
  std::erase_if(findings_.cast,
                [](const Key& key) { return RankCopiesKey::parse(key).has_value(); });
  const bool is_redirected = own_copies_ && !own_copies_->keys().empty();
  if (!findings_.missing.empty() && group_.sum(has_found_ || is_redirected ? 1 : 0) == 0) {
    group_.attempt([&] { refuse_for_nothing_found(findings_); }, ProcessGroup::Blame::kNobody);
  }
  if (!options_.strict || std::ranges::all_of(findings_.unused, is_note)) return;
  group_.attempt(
      [&] {
        std::set<Key> tops;
        for (const State::Shard& shard : asked.shards()) tops.insert(top_of(shard.key));
        for (const auto& [key, item] : asked.values()) tops.insert(top_of(key));
        refuse_unused(findings_, tops, options_);
      },
      ProcessGroup::Blame::kNobody);
}

void Load::add_tensor(const Reading& reading) {
  const LocalEntry& local = layout().entries()[reading.match.local];
  const Entry& stored = reading.match.stored;
  for (const Reading::Read& read : reading.reads) {
    Fetch& fetch = fetches_.emplace_back(Fetch{&local.key, stored.dtype, read.piece, {}});
    for (const std::size_t target : read.targets) {
      const Part& part = reading.targets[target];
      fetch.targets.push_back({part.box, layout().view_of(part)});
      bytes_to_read_ += byte_size(stored.dtype, intersect(part.box, read.piece.box)->extent);
    }
  }
  if (stored.shape == local.shape) return;
  for (std::size_t shard = 0; shard < local.boxes.size(); ++shard) {
    for (const Box& beyond : subtract(local.boxes[shard], Box::whole(stored.shape))) {
      padding_.push_back(layout().box_view(local, shard).view_of(beyond));
    }
  }
}

void Load::add_value(const Reading& reading) {
  const LocalEntry& local = layout().entries()[reading.match.local];
  const bool as_list =
      local.kind == EntryKind::kPerRankValue && per_rank_ == LoadOptions::PerRank::kAll;
  IncomingValue& incoming = values_.emplace_back(
      IncomingValue{&local.key, std::vector<Bytes>(reading.reads.size()), as_list});
  for (const Reading::Read& read : reading.reads) {
    const Piece stored = reader_->bytes_of_value(read.piece);
    Bytes& bytes = incoming.pieces[reading.reads.size() > 1 ? read.piece.box.offset[0] : 0];
    bytes.resize(stored.box.extent[0]);
    bytes_to_read_ += std::ssize(bytes);
    fetches_.push_back({&local.key, DType::kU8, stored, {box_view_on(bytes)}});
  }
}

/// Finds missing, short and foreign files, and ties that do not hold, while the destinations are
/// still as they were.
void Load::check_files(Monitor& monitor) {
  reader_->open_ahead([&] { monitor.advance(); });
  fetches_.reserve(readings_.size());
  for (const Reading& reading : readings_) {
    if (reading.twin) {
      check_tie(layout(), reading, readings_[*reading.twin], *reader_,
                staging_to_read(workspace_->staging(false)), monitor);
    } else {
      reading.match.stored.kind == EntryKind::kTensor ? add_tensor(reading) : add_value(reading);
    }
    monitor.advance();
  }
  readings_ = std::vector<Reading>();
  reader_->check_ahead(fetches_, [&] { monitor.advance(); });
  for (const std::size_t i : storage_order(fetches_)) {
    reader_->check(fetches_[i]);
    if (shares_chunks()) chunk_exchange_.survey(i, fetches_[i], reader_->chunk_shape(fetches_[i]));
    monitor.advance();
  }
}

/// Ranks that read the same bytes get them from the page cache, once one of them has. A rank that
/// wants no more than an even share of its tensors is taken to have no such company.
bool Load::seems_sole_reader() const {
  if (options_.replicas == LoadOptions::Replicas::kReadOnce || is_remote()) return true;
  double whole = 0;
  double own = 0;
  for (const LocalEntry& local : layout().entries()) {
    whole += static_cast<double>(byte_size(local.dtype, local.shape));
    for (const Box& box : local.boxes)
      own += static_cast<double>(byte_size(local.dtype, box.extent));
  }
  return own * ranks_ <= 1.25 * whole;
}

/// What fits in the page cache is read through it, where the next load then finds it.
Staging Load::choose_access(Scan& scan) {
  const bool is_sole = seems_sole_reader();
  const bool fits = bytes_to_read_ < kSurelyFits || workspace_->fits_page_cache(bytes_to_read_);
  if (is_sole && !fits && scan.try_direct_io()) return workspace_->staging(true);
  const auto residence = scan.try_mapping(is_sole);
  if (residence == Scan::Residence::kOnDisk) return workspace_->staging_to_page_in();
  return workspace_->staging(is_sole && fits && !residence && scan.try_direct_io());
}

void Load::read_values(Monitor& monitor) {
  check_files(monitor);
  run_fetches(monitor);
}

void Load::run_fetches(Monitor& monitor) {
  const std::unique_ptr<Scan> scan = reader_->scan(fetches_);
  const Staging staging = staging_to_read(choose_access(*scan));
  scan->allow_in_place(lease_);
  MemorySink sink(fetches_, workspace_->devices(), lease_);
  pool_peak_ = run_pipeline(*scan, *scan, sink, staging, monitor);

  for (IncomingValue& incoming : values_) {
    Value::List all;
    for (const Bytes& bytes : std::exchange(incoming.pieces, {})) {
      all.push_back(about([&] { return phrase("the value ", quote(*incoming.key)); },
                          [&] { return decode_value(bytes); }));
    }
    incoming.value = incoming.as_list ? Value(std::move(all)) : std::move(all.at(0));
  }
}

void Load::read_shared_chunks(Monitor& monitor) {
  const std::unique_ptr<Scan> scan = reader_->scan(fetches_);
  MemorySink sink(fetches_, workspace_->devices(), lease_);
  Staging staging = workspace_->staging(false);
  staging.memory = staging.memory.first(staging.memory.size() - ChunkExchange::room_in(staging));
  if (is_remote() && scan->try_direct_io()) staging.pace = Staging::Pace::kDeep;
  run_pipeline(*scan, *scan, sink, staging_to_read(staging), monitor);
}

void Load::read_data(Monitor& monitor) {
  run_fetches(monitor);
  const auto use = lease_.use();
  const std::span memory = staging_to_read(workspace_->staging(false)).memory;
  Transfer transfer(workspace_->devices(), memory.first(kMaxBlockBytes));
  if (own_copies_)
    own_copies_->fill_tensors(transfer, memory.subspan(kMaxBlockBytes, kMaxBlockBytes));
  for (const View& view : padding_) transfer.clear(view);
  Fences fences = transfer.finish();
  wait_for(fences);
}

void Load::set_values(State& state) {
  for (IncomingValue& incoming : std::exchange(values_, {})) {
    replace_value(state, *incoming.key, std::move(incoming.value));
  }
}

}  // namespace shardkeep
