// Usage: mpirun -n 2 api FOLDER
// Uses the whole public API, as a program that was written against a release. It is only ever added
// to. Fields are given both by name and by position, so a new one must come last.

#include <shardkeep/mpi.h>
#include <shardkeep/nccl.h>
#include <shardkeep/shardkeep.h>

#include <array>
#include <csignal>
#include <iostream>
#include <numeric>

#define CHECK(...) check(static_cast<bool>(__VA_ARGS__), __LINE__)

namespace {

using namespace shardkeep;
using Path = std::filesystem::path;

void check(bool holds, int line) {
  if (!holds) throw std::logic_error("the check on line " + std::to_string(line) + " failed");
}

template <typename Work>
std::optional<ErrorCode> code_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.code();
  }
  return {};
}

void use_names() {
  using enum DType;
  int number = 0;
  for (const DType dtype :
       {kBool,   kU8,         kI8,         kU16, kI16,    kU32,   kI32,    kU64,
        kI64,    kF16,        kBF16,       kF32, kF64,    kC64,   kF8E4M3, kF8E5M2,
        kF8E8M0, kF8E4M3Fnuz, kF8E5M2Fnuz, kF4,  kF6E2M3, kF6E3M2}) {
    CHECK(static_cast<int>(dtype) == number++ && parse_dtype(to_string(dtype)) == dtype);
  }
  CHECK(bit_width(kF4) == 4 && to_string(kBF16) == "BF16");

  using enum ErrorCode;
  for (const ErrorCode code :
       {kInvalidArgument, kMismatch, kNotFound, kAlreadyExists, kCorrupt, kReplaced, kUnsupported,
        kStorage, kDevice, kOutOfMemory, kTimeout, kCommunication, kInterrupted, kInternal}) {
    const Error error(code, "why");
    CHECK(error.code() == code && static_cast<const std::runtime_error&>(error).what()[0] == 'w');
  }
  const Error error(kStorage, "why", ErrorContext{.rank = 3, .key = "a.b", .file = "run/data"});
  CHECK(error.rank() == 3 && error.key() == "a.b" && error.file() == error.context().file);
}

void use_keys() {
  using Kind = Key::Step::Kind;
  const Key key = Key().child("a").child(1).child(2, Kind::kListIndex).child(3, Kind::kTupleIndex);
  const std::vector<Key::Step> steps = key.steps();
  CHECK(key.to_string() == "a.1.2.3" && steps[0].kind == Kind::kText && steps[0].text == "a");
  CHECK(steps[1].kind == Kind::kInteger && steps[1].number == 1);
  CHECK(Key(std::string("a")) == Key(std::string_view("a")) && (Key("a") < key || key < Key("a")));
}

void use_values() {
  const Value::BigInteger big = {.negative = true, .magnitude = Bytes(9, std::byte{1})};
  const Value::List list = {Value(),
                            nullptr,
                            true,
                            7,
                            0.5,
                            "a",
                            std::string("b"),
                            std::string_view("c"),
                            Bytes(2),
                            big,
                            Value::Tuple{.items = {1}}};
  const Value map = Value::Map{{"list", list}};
  CHECK(map.as<Value::Map>()[0].second == Value(list) && list[3].to_string() == "7");
  CHECK(list[2].as<bool>() && list[3].as<std::uint8_t>() == 7 && list[4].as<float>() == 0.5F);
  CHECK(list[5].as<std::string>() == "a" && list[9].as<Value::BigInteger>().negative);
  const Value::Variant& variant = list[10].variant();
  CHECK(std::get<Value::Tuple>(variant).items.size() == 1);
}

void use_views() {
  const auto memory = std::make_shared<std::array<float, 6>>();
  const View view = {.data = memory->data(),
                     .dtype = DType::kF32,
                     .shape = {2, 3},
                     .strides = {3, 1},
                     .location = {.kind = Location::Kind::kHost, .device = 0, .stream = nullptr},
                     .owner = memory};
  const View same = {memory->data(), DType::kF32, {2, 3}, {3, 1}, {}, memory};
  CHECK(view.location.is_host() && view.location == same.location);
  CHECK(view.transpose(0, 1).shape == Dims{3, 2} && view.slice(1, 0, 3, 2).shape == Dims{2, 2});
  const std::array parts = {view.slice(0, 0, 1), view.slice(0, 1, 2)};
  CHECK(merge_in_place(parts, 0).value_or(View()).data == view.data);
  CHECK(merge(parts, 1).shape == Dims{1, 6});
  CHECK(Location::cuda(1).kind == Location::Kind::kCuda && Location::cuda(1, nullptr).device == 1);

  const MemoryInfo host = memory_info();
  CHECK(host.free > 0 && host.free <= memory_info(Location()).total);
}

/// Rank r has the elements 4r to 4r + 3 of "w", which has the shape [4, 2].
struct Rows {
  explicit Rows(int rank) {
    std::iota(numbers.begin(), numbers.end(), 4 * rank);
    state.add("w", {numbers.data(), DType::kI32, {2, 2}},
              {.global_shape = {4, 2},
               .offset = {2L * rank, 0},
               .flat = {},
               .padded = false,
               .changes_early = true});
    state.set("step", 5);
    state.set_per_rank("own", rank);
  }

  std::array<int, 4> numbers = {};
  State state;
};

void use_saves(Checkpointer& checkpointer, int rank, const Path& path) {
  const Rows rows(rank);
  CHECK(rows.state.shards()[0].key == "w" && rows.state.shards()[0].view.shape.size() == 2);
  CHECK(rows.state.shards()[0].placement.changes_early && rows.state.values().at("own").per_rank);
  const State::Item& step = rows.state.values().at("step");
  CHECK(step.value == rows.state.value("step"));

  std::int64_t written = 0;
  const Observer observer = {.progress =
                                 [&](const Progress& now) {
                                   if (now.phase == "write" && now.bytes == now.total_bytes)
                                     written = now.bytes;
                                 },
                             .log =
                                 [](LogLevel level, std::string_view /*line*/) {
                                   CHECK(level == LogLevel::kInfo || level == LogLevel::kWarning ||
                                         level == LogLevel::kError);
                                 }};
  const Report report =
      checkpointer.save(rows.state, path, SaveOptions{false, true, false, true, observer});
  const Report::Phase& phase = report.phases.at(0);
  CHECK(report.bytes == written && report.blocked > Seconds(0) && report.pool_peak > 0);
  CHECK(phase.name == "plan" && phase.time >= Seconds(0) && report.slowest_rank < 2);
  CHECK(report.warnings.empty() && report.removed_steps.empty());
  CHECK(code_of([&] { checkpointer.save(rows.state, path); }) == ErrorCode::kAlreadyExists);

  Saving saving;
  CHECK(saving.done());
  saving = checkpointer.save_async(rows.state, path,
                                   {.overwrite = true,
                                    .compress = false,
                                    .lazy = true,
                                    .check_replicas = false,
                                    .observer = {}});
  saving.wait_staged();
  CHECK(Saving(std::move(saving)).wait().bytes == report.bytes);
  checkpointer.release();

  const std::vector<EntryInfo> entries = list(path);
  CHECK(entries.at(0).kind == EntryKind::kPerRankValue && entries.at(1).kind == EntryKind::kValue);
  const EntryInfo& w = entries.at(2);
  CHECK(w.key == "w" && w.kind == EntryKind::kTensor && w.dtype == DType::kI32);
  CHECK(w.shape == Dims{4, 2} && w.pieces == 2 && !w.tied_to);
}

void use_loads(Checkpointer& checkpointer, int rank, const Path& path) {
  using PerRank = LoadOptions::PerRank;
  using Replicas = LoadOptions::Replicas;
  std::array<int, 3> numbers = {};
  State state;
  state.add("w", {numbers.data(), DType::kI32, {3}},
            Placement{{4, 2}, {}, FlatRange{.extent = {4, 2}, .start = 2}, false, false});
  state.set_per_rank("own", nullptr);
  checkpointer.load(state, path);
  CHECK(numbers == std::array{2, 3, 4} && state.get<int>("own") == rank);
  checkpointer.load(state, path, {true, true, PerRank::kOwn, Replicas::kAuto, nullptr, {}});
  checkpointer.load(state, path,
                    {.per_rank = PerRank::kOwnOrSkip, .replicas = Replicas::kReadEach});

  state.set("absent", 1);
  const LoadReport report = checkpointer.load(state, path,
                                              {.strict = false,
                                               .cast = false,
                                               .per_rank = PerRank::kAll,
                                               .replicas = Replicas::kReadOnce,
                                               .transport = {},
                                               .observer = {}});
  CHECK(report.missing == std::vector<Key>{"absent"} && report.unused == std::vector<Key>{"step"});
  CHECK(report.cast.empty() && report.padded.empty() && report.bytes > 0);
  CHECK(state.get<Value::List>("own") == Value::List{0, 1});

  const auto load_by = [&](const std::shared_ptr<Transport>& transport) {
    checkpointer.load(state, path, {.strict = false, .transport = transport});
  };
  CHECK(code_of([&] { load_by(nccl::transport(nullptr)); }));
  CHECK(code_of([&] { load_by(nccl::transport(nullptr, {0, 1})); }));
}

void use_gathers(Checkpointer& checkpointer, int rank) {
  const Rows rows(rank);
  const State::Shard& shard = rows.state.shards()[0];
  State tensors;
  tensors.add(shard.key, shard.view, shard.placement);
  const GatheredTensors all = checkpointer.gather(tensors, {.dst = 1, .observer = {}});
  CHECK(rank == 0 ? all.tensors.empty() : static_cast<int*>(all.tensors.at("w").data)[3] == 3);
  CHECK(checkpointer.gather(tensors).tensors.size() == 1U - rank && all.warnings.empty());
  const GatheredBatches batches = checkpointer.gather_batches(shard.view, GatherOptions{0, {}});
  CHECK(rank == 1 || (batches.tensor.shape == Dims{4, 2} && batches.lengths == Dims{2, 2}));
  CHECK(checkpointer.gather_batches(shard.view).warnings.empty());
}

void use_manager(Checkpointer& checkpointer, int rank, const Path& root) {
  Rows rows(rank);
  CHECK(!Manager(checkpointer, root).restore(rows.state).step);
  Manager manager(checkpointer, root, ManagerOptions{0, 0, {}});
  manager =
      Manager(checkpointer, root, {.keep = 1, .keep_every = 10, .save_on_signals = {SIGUSR1}});
  manager.save(10, rows.state);
  manager.save_async(11, rows.state).wait();
  manager.save_async(11, rows.state, {.overwrite = true}).wait();
  CHECK(manager.save(12, rows.state, {}).removed_steps == std::vector<std::int64_t>{11});
  CHECK(manager.steps() == std::vector<std::int64_t>{10, 12} && manager.latest() == 12);
  CHECK(manager.path_of(12) == root / "step-12" && !manager.save_requested());
  const RestoreReport report =
      manager.restore(rows.state, {.step = 10, .fall_back = true, .load = {}});
  CHECK(report.step == 10 && report.damaged_steps.empty() && report.missing.empty());
  CHECK(manager.restore(rows.state, RestoreOptions{std::nullopt, false, {}}).step == 12);
  const SweepReport swept = manager.sweep();
  CHECK(swept.files == 0 && swept.bytes == 0 && swept.warnings.empty());
}

void use_best_steps(Checkpointer& checkpointer, int rank, const Path& root) {
  using Best = ManagerOptions::Best;
  const Rows rows(rank);
  Manager manager(checkpointer, root,
                  {.keep = 1, .keep_best = 1, .best = Best::kMin, .incremental = true});
  manager.save(1, rows.state, {.keep_others = true}, 0.5);
  manager.save_async(2, rows.state, {}, 2.0).wait();
  CHECK(manager.best() == 1 && manager.metrics().at(2) == 2.0);
  CHECK(Manager(checkpointer, root, {.best = Best::kMax}).best() == 2);

  Manager tiered(
      checkpointer, root / "tiered",
      {.local = root / ("node-" + std::to_string(rank)), .copies = 2, .upload_every = 10});
  tiered.save(1, rows.state);
  Rows restored(rank);
  CHECK(tiered.restore(restored.state).lost_steps.empty());
  tiered.abandon_after(1);
  tiered.upload_latest();
  CHECK(tiered.wait_uploaded().warnings.empty());
}

void use_megatron() {
  using megatron::Cut;
  const megatron::Layout layout(3, 4,
                                megatron::Parallelism{.tensor = 2, .pipeline = 2, .expert = 1});
  CHECK(layout.tensor().number == 1 && layout.pipeline().count == 2 && layout.expert().count == 1);
  CHECK(layout.layers(4).at(0).number == 2 && layout.experts(3).size() == 3);
  const megatron::Layout halves({1, 2}, {0, 1}, megatron::Index{.number = 0, .count = 1});
  CHECK(megatron::Layout({0, 1}, {0, 1}).local_shape({Cut::kNone, {4, 2}}) == Dims{4, 2});
  CHECK(halves.local_shape({Cut::kRow, {4, 2}, {}, {}}) == Dims{4, 1});
  CHECK(halves.local_shape({Cut::kColumn, {4, 2}}) ==
        halves.local_shape({Cut::kVocabulary, {4, 2}}));

  const megatron::Parameter gated = {
      .cut = Cut::kGated, .shape = {4, 2}, .layer = {}, .expert = {}};
  CHECK(halves.placements(gated).at(1).offset == Dims{3, 0});
  std::array<float, 4> local = {};
  State state;
  halves.add(state, "w", gated, {local.data(), DType::kF32, {2, 2}});
  halves.add_range(state, "moment", gated, {local.data(), DType::kF32, {1}}, 0);
  CHECK(state.shards().size() >= 3);
}

void use_differences(Checkpointer& checkpointer, int rank, const Path& path) {
  State state;
  state.set("mean", rank);
  state.mark_as_buffer("mean");
  CHECK(state.buffers().contains("mean"));
  bool captured = false;
  checkpointer.save_async(state, path, {.lazy = true, .on_captured = [&] { captured = true; }})
      .wait();
  checkpointer.load(state, path, {.per_rank = LoadOptions::PerRank::kFirst, .complete = true});
  CHECK(captured && state.get<int>("mean") == rank);
}

void use_all(int rank, const Path& folder) {
  use_names();
  use_keys();
  use_values();
  use_views();
  use_megatron();
  const std::shared_ptr<Communicator> ranks = mpi::communicator(MPI_COMM_WORLD);
  Checkpointer checkpointer;
  checkpointer = Checkpointer(Options{4 << 20, 1, std::chrono::minutes(1)});
  checkpointer =
      Checkpointer(ranks, {.staging_bytes = 0, .threads = 0, .timeout = std::chrono::minutes(5)});
  use_saves(checkpointer, rank, folder / "one");
  use_loads(checkpointer, rank, folder / "one");
  use_gathers(checkpointer, rank);
  use_differences(checkpointer, rank, folder / "two");
  use_manager(checkpointer, rank, folder / "run");
  use_best_steps(checkpointer, rank, folder / "best");
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  try {
    use_all(rank, argc > 1 ? argv[1] : ".");
  } catch (const std::exception& error) {
    std::cerr << "rank " << rank << ": " << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  if (rank == 0) std::cout << "the whole API works\n";
  MPI_Finalize();
}
