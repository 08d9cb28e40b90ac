#include "engine/gather/gather.h"

#include <algorithm>

#include "plan/save_plan.h"

namespace shardkeep {
namespace {

/// What the root must know of a rank's batch.
struct BatchShape {
  static auto fields(auto& self) { return std::tie(self.dtype, self.shape); }

  std::string describe() const { return shardkeep::describe(EntryKind::kTensor, dtype, shape); }
  bool joins(const BatchShape& other) const {
    return dtype == other.dtype &&
           std::equal(shape.begin() + 1, shape.end(), other.shape.begin() + 1, other.shape.end());
  }

  DType dtype = DType::kU8;
  Dims shape;
};

/// Its pages are not touched until the bytes arrive.
View allocate(DType dtype, const Dims& shape) {
  check_tensor(dtype, shape);
  const std::shared_ptr<std::byte[]> memory(new std::byte[byte_size(dtype, shape)]);
  View view = dense_view(memory.get(), dtype, shape);
  view.owner = memory;
  return view;
}

void prepare_tensors(const Entries& entries, std::map<Key, View>& tensors, Flows& flows) {
  std::vector<std::pair<Piece, const View*>> pieces;
  for (const auto& [key, entry] : entries) {
    if (entry.tied_to) continue;
    const View& tensor = tensors[key] = allocate(entry.dtype, entry.shape);
    for (Piece& piece : pieces_of(entry.runs)) pieces.emplace_back(std::move(piece), &tensor);
  }
  for (const auto& [key, entry] : entries) {
    if (entry.tied_to) tensors[key] = tensors.at(*entry.tied_to);
  }
  std::ranges::sort(pieces, {}, [](const auto& placed) { return placed.first.ordinal; });
  for (const auto& [piece, tensor] : pieces) {
    flows.receives.push_back({static_cast<int>(piece.file), subview(*tensor, piece.box)});
  }
}

/// A batch of length 0 has no say in the dtype and the other axes.
void prepare_batches(const std::vector<BatchShape>& batches, GatheredBatches& result,
                     Flows& flows) {
  const auto filled =
      std::ranges::find_if(batches, [](const BatchShape& batch) { return batch.shape[0] > 0; });
  const BatchShape& model = filled == batches.end() ? batches[0] : *filled;
  Dims shape = model.shape;
  shape[0] = 0;
  for (const BatchShape& batch : batches) {
    if (batch.shape[0] > 0 && !batch.joins(model)) {
      fail(ErrorCode::kInvalidArgument,
           "the batch is {} on rank {} but {} on rank {}; only axis 0 may differ", model.describe(),
           filled - batches.begin(), batch.describe(), result.lengths.size());
    }
    result.lengths.push_back(batch.shape[0]);
    shape[0] += batch.shape[0];
  }
  result.tensor = allocate(model.dtype, shape);
  std::int64_t start = 0;
  for (int rank = 0; rank < std::ssize(batches); start += result.lengths[rank++]) {
    flows.receives.push_back({rank, result.tensor.slice(0, start, start + result.lengths[rank])});
  }
}

}  // namespace

void Gather::open(const char* what, const State& state) {
  Call call = {fmt::format("gather {} to rank {}", what, root_), ""};
  call.error = error_from([&] {
    if (root_ < 0 || root_ >= ranks_) fail(ErrorCode::kInvalidArgument, "the job has no such rank");
    if (!state.values().empty()) {
      fail(ErrorCode::kInvalidArgument, "{} is a value, and only tensors can be gathered",
           quote(state.values().begin()->first));
    }
    take_in(state);
    layout().refuse_repeats();
    provide_pool();
  });
  group_.open(call);
}

// The plan is that of a save, with the root in place of the files.
GatheredTensors Gather::tensors(const State& state) {
  open("tensors", state);
  const SavePlan plan = plan_save(layout(), Router(group_));
  wire::Outbox outbox;
  for (const Record& record : plan.records) outbox.send(root_, record);
  const std::vector<Message> records = group_.exchange(outbox.take());

  GatheredTensors result;
  group_.attempt([&] {
    prepare_tensors(join_records(wire::decode_all<Record>(records)), result.tensors, flows_);
    for (const Assignment& assignment : plan.assignments) {
      flows_.sends.push_back({root_, layout().view_of(assignment.part)});
    }
  });
  static_cast<Report&>(result) = transfer();
  return result;
}

GatheredBatches Gather::batches(const View& batch) {
  State state;
  state.add("batch", batch);
  open("batches", state);
  group_.attempt([&] {
    if (batch.shape.empty()) fail(ErrorCode::kInvalidArgument, "a batch needs at least one axis");
  });
  const auto shapes = wire::decode_all<BatchShape>(
      group_.exchange({{root_, wire::encode(BatchShape{batch.dtype, batch.shape})}}));
  GatheredBatches result;
  group_.attempt(
      [&] {
        if (rank_ == root_) prepare_batches(shapes, result, flows_);
      },
      ProcessGroup::Blame::kNobody);
  flows_.sends = {{root_, batch}};
  static_cast<Report&>(result) = transfer();
  return result;
}

Report Gather::transfer() {
  recorder_.enter("transfer", flows_.bytes());
  recorder_.report.slowest_rank =
      group_.slowest(move_flows(flows_, group_, *workspace_, recorder_));
  recorder_.report.bytes = (rank_ == root_ ? Flows{{}, flows_.receives} : flows_).bytes();
  return recorder_.finish();
}

}  // namespace shardkeep
