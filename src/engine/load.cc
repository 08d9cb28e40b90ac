#include "engine/load.h"

#include <algorithm>
#include <set>

#include "codec/value_codec.h"
#include "device/transfer.h"
#include "formats/native/data_reader.h"

namespace shardkeep {
namespace {

/// A rank reads its files one after another, so it needs few footers at a time.
constexpr std::int64_t kCacheBytes = 512 << 10;

std::string describe(const LoadOptions& options) {
  std::string text;
  if (!options.strict) text += ", not strictly";
  if (!options.cast) text += ", with no casts";
  if (options.per_rank == LoadOptions::PerRank::kOwnOrSkip) text += ", with per_rank kOwnOrSkip";
  if (options.per_rank == LoadOptions::PerRank::kAll) text += ", with per_rank kAll";
  if (options.replicas == LoadOptions::Replicas::kReadOnce) text += ", reading once";
  if (options.transport) text += ", with a transport";
  return text;
}

}  // namespace

LoadReport Load::run(State& state, const Path& path, const std::optional<std::string>& version) {
  Call call = describe_call("load", state, path);
  choose_replicas();
  call.options = describe(options_);
  if (!call.error) {
    call.error = error_from([&] {
      check_destinations();
      handovers_ = std::make_unique<Handovers>(rank_, ranks_, options_.transport, layout());
      provide_pool();
    });
  }
  team_.open(call);

  open(version);
  findings_ = plan();
  if (!reader_) fetch_file_table();
  team_.run("opening the data", step(&Load::check_files));

  modified_ = true;
  try {
    fill_destinations();
  } catch (const Error& error) {
    fail(error.code(), "{}{}", error.what(), kModified);
  }
  for (IncomingValue& incoming : values_) {
    if (incoming.holding->kind == EntryKind::kValue) {
      state.set(incoming.holding->key, std::move(incoming.value));
    } else {
      state.set_per_rank(incoming.holding->key, std::move(incoming.value));
    }
  }
  return {recorder_.finish(), std::move(findings_.missing), std::move(findings_.unused),
          std::move(findings_.cast), std::move(findings_.padded)};
}

// On one host the page cache already reads each byte once, and hands it on faster than we can.
void Load::choose_replicas() {
  using Replicas = LoadOptions::Replicas;
  if (options_.replicas != Replicas::kAuto) return;
  const bool once = options_.transport || team_.communicator().ranks_on_host() < ranks_;
  options_.replicas = once ? Replicas::kReadOnce : Replicas::kReadEach;
}

void Load::fill_destinations() {
  const Team::Outcome read =
      run_phase("read", bytes_to_read_, "reading its data", step(&Load::read_data));
  recorder_.report.bytes = read.bytes;
  recorder_.report.slowest_rank = read.slowest_rank;
  recorder_.report.pool_peak = pool_peak_;
  if (options_.replicas != LoadOptions::Replicas::kReadOnce) return;

  handovers_->pass_on(team_, *workspace_, recorder_);
  if (!options_.transport) return;
  broadcasting_ = true;
  try {
    run_phase("broadcast", handovers_->broadcast_bytes(), "broadcasting",
              step(&Load::broadcast_data));
  } catch (const Error& error) {
    fail(error.code(), "{}; abort the NCCL communicator before using or freeing the tensors",
         error.what());
  }
}

// A broadcast that has lost a member never ends until its communicator is aborted.
void Load::let_go() noexcept {
  if (broadcasting_) {
    workspace_->devices().leave_unsettled();
  } else {
    Operation::let_go();
  }
}

void Load::broadcast_data(Monitor& monitor) {
  handovers_->broadcast(workspace_->devices(), monitor);
}

void Load::check_destinations() const {
  for (const Holding& holding : layout().holdings()) {
    for (const View& view : layout().views(holding)) {
      if (!may_overlap_itself(view)) continue;
      fail(ErrorCode::kInvalidArgument,
           "{}: a view of shape {} with strides {} has elements that share memory, so nothing can "
           "be loaded into it",
           quote(holding.key), to_string(view.shape), to_string(view.strides));
    }
  }
}

Findings Load::plan() {
  std::optional<Directory> directory;
  team_.attempt([&] {
    about([] { return "its index is damaged"; },
          [&] {
            directory.emplace(router_, owners_, std::move(bucket_.records));
            owned_files_ = native::table_of(std::move(bucket_.files));
          });
  });
  LoadPlan plan = plan_load(layout(), options_, handovers_->group(), *directory, router_);
  readings_ = std::move(plan.readings);
  team_.attempt([&] { handovers_->adopt(std::move(plan.shared)); });
  for (const std::string& warning : plan.warnings) recorder_.warn(warning);
  return team_.broadcast(plan.findings, ranks_ - 1);
}

/// A rank gets only the rows of the files that it will read.
void Load::fetch_file_table() {
  std::set<std::uint64_t> wanted;
  for (const Reading& reading : readings_) {
    for (const Reading::Read& read : reading.reads) wanted.insert(read.piece.file);
  }
  std::vector<Address> addresses;
  addresses.reserve(wanted.size());
  for (const std::uint64_t id : wanted) {
    addresses.push_back(router_.address_at(owners_.rank_for(route_hash(id)), {0, id}));
  }
  const native::FileTable owned = std::move(owned_files_);
  const auto find_row = [&](const Address& address) {
    const auto row = owned.find(address.low);
    return row == owned.end() ? std::nullopt : std::optional(row->second);
  };
  native::FileTable table;
  for (const auto& row : router_.look_up(addresses, find_row)) {
    if (row) table.emplace(row->id, *row);  // If not, the reader says so.
  }
  reader_ = native::open_data(storage(), folder_, manifest_.save_id, std::move(table), kCacheBytes);
}

void Load::add_tensor(const Reading& reading) {
  const Holding& holding = layout().holdings()[reading.match.holding];
  const Entry& stored = reading.match.stored;
  for (const Reading::Read& read : reading.reads) {
    Fetch& fetch = fetches_.emplace_back(Fetch{&holding.key, stored.dtype, read.piece, {}});
    for (const std::size_t target : read.targets) {
      const Part& part = reading.targets[target];
      fetch.targets.push_back({part.box, layout().view_of(part)});
      bytes_to_read_ += byte_size(stored.dtype, intersect(part.box, read.piece.box)->extent);
    }
  }
  if (stored.shape == holding.shape) return;
  for (std::size_t shard = 0; shard < holding.boxes.size(); ++shard) {
    for (const Box& beyond : subtract(holding.boxes[shard], Box::whole(stored.shape))) {
      padding_.push_back(layout().window(holding, shard).view_of(beyond));
    }
  }
}

void Load::add_value(const Reading& reading) {
  const Holding& holding = layout().holdings()[reading.match.holding];
  IncomingValue& incoming =
      values_.emplace_back(IncomingValue{&holding, std::vector<Bytes>(reading.reads.size())});
  for (const Reading::Read& read : reading.reads) {
    const Piece stored = reader_->bytes_of_value(read.piece);
    Bytes& bytes = incoming.pieces[reading.reads.size() > 1 ? read.piece.box.offset[0] : 0];
    bytes.resize(stored.box.extent[0]);
    bytes_to_read_ += std::ssize(bytes);
    fetches_.push_back({&holding.key, DType::kU8, stored, {window_on(bytes)}});
  }
}

/// Finds missing, short and foreign files while the destinations are still as they were.
void Load::check_files(Monitor& monitor) {
  for (const Reading& reading : std::exchange(readings_, {})) {
    reading.match.stored.kind == EntryKind::kTensor ? add_tensor(reading) : add_value(reading);
    monitor.advance();
  }
  for (const std::size_t i : storage_order(fetches_)) {
    reader_->check(fetches_[i]);
    monitor.advance();
  }
}

/// Ranks that read the same bytes get them from the page cache, once one of them has. A rank that
/// wants no more than an even share of its tensors is taken to have no such company.
bool Load::seems_sole_reader() const {
  if (options_.replicas == LoadOptions::Replicas::kReadOnce) return true;
  double whole = 0;
  double own = 0;
  for (const Holding& holding : layout().holdings()) {
    whole += static_cast<double>(byte_size(holding.dtype, holding.shape));
    for (const Box& box : holding.boxes)
      own += static_cast<double>(byte_size(holding.dtype, box.extent));
  }
  return own * ranks_ <= 1.25 * whole;
}

void Load::read_data(Monitor& monitor) {
  const std::unique_ptr<Scan> scan = reader_->scan(fetches_);
  const Staging staging = workspace_->staging(seems_sole_reader() && scan->try_direct_io());
  MemorySink sink(fetches_, workspace_->devices(), loan_);
  pool_peak_ = run_pipeline(*scan, *scan, sink, staging, monitor);

  for (IncomingValue& incoming : values_) {
    about([&] { return "the value " + quote(incoming.holding->key); }, [&] { decode(incoming); });
  }
  const auto use = loan_.use();
  Transfer transfer(workspace_->devices(), staging.memory.first(kMaxBlockBytes));
  for (const View& view : padding_) transfer.clear(view);
  Fences fences = transfer.finish();
  wait_for(fences);
}

void Load::decode(IncomingValue& incoming) const {
  Value::List all;
  for (const Bytes& bytes : std::exchange(incoming.pieces, {})) all.push_back(decode_value(bytes));
  const bool as_list = incoming.holding->kind == EntryKind::kPerRankValue &&
                       options_.per_rank == LoadOptions::PerRank::kAll;
  incoming.value = as_list ? Value(std::move(all)) : std::move(all.at(0));
}

}  // namespace shardkeep
