// These hold for any driver, and run on the real one where there is a GPU.

#include "device/gpu.h"
#include "support/random.h"

namespace shardkeep::test {
namespace {

class Cuda : public GpuTest {
 protected:
  static State state_of(const View& view, const Placement& placement = {}) {
    State state;
    state.add("w", view, placement);
    return state;
  }

  /// Through the device both ways, each time checked against the host.
  bool round_trips(const std::vector<Shard>& saving, const std::vector<Shard>& loading,
                   bool compress = false) {
    checkpointer_.save(gpu_.upload(Memory::filled(saving)), path_,
                       {.overwrite = true, .compress = compress});
    Memory on_host = Memory::blank(loading);
    Memory on_device = Memory::blank(loading);
    State state = gpu_.upload(on_device);
    checkpointer_.load(on_host.state, path_);
    checkpointer_.load(state, path_);
    gpu_.download(on_device);
    return on_host.is_exact() && on_device.is_exact();
  }

  Gpu gpu_{Gpu::last_ordinal()};
  Checkpointer checkpointer_{{.staging_bytes = 4 << 20}};
};

TEST_F(Cuda, AnyLayoutLoadsIntoAnyOther) {
  EXPECT_TRUE(for_random_cases(60, [&] {
    const std::vector tensors = {random_tensor("a"), random_tensor("b")};
    const auto saving = random_layout(tensors, 1)[0];
    const auto loading = random_layout(tensors, 1)[0];
    return round_trips(saving, loading, pick(0, 1) == 1);
  }));
}

TEST_F(Cuda, ATensorLargerThanThePoolIsExactEvenTransposed) {
  const Tensor tensor = {"w", DType::kF64, {1100, 1500}};
  const Shard transposed = {tensor, Box::whole(tensor.shape), {.order = {1, 0}}};
  EXPECT_TRUE(round_trips({whole(tensor)}, {transposed}));
  EXPECT_TRUE(round_trips({transposed}, {part_of(tensor, 1, 1, 3)}));
}

TEST_F(Cuda, RowsThatLieFarApartAreExact) {
  const Tensor tensor = {"w", DType::kU8, {3, 1000}};
  const Shard apart = {tensor, Box::whole(tensor.shape), {.steps = {2000, 1}}};
  EXPECT_TRUE(round_trips({apart}, {apart}));
}

TEST_F(Cuda, CopiesComeAfterTheWorkOnTheCallersStream) {
  for (const bool default_stream : {false, true}) {
    View view = gpu_.upload(Bytes(1 << 16));
    if (default_stream) view.location.stream = nullptr;
    State state = state_of(view);
    gpu_.set_later(view, 7);
    checkpointer_.save(state, path_, {.overwrite = true});
    gpu_.set_later(view, 9);
    checkpointer_.load(state, path_);
    gpu_.use([] { CUDA(cuStreamSynchronize, nullptr); });
    EXPECT_TRUE(gpu_.download(view) == Bytes(1 << 16, std::byte{7}));
  }
}

TEST_F(Cuda, AnIncrementalSaveComparesWhatTheStreamHadBeforeIt) {
  const View frozen = gpu_.upload(Bytes(6 << 20));
  const View trained = gpu_.upload(Bytes(1 << 20));
  State state = state_of(frozen);
  state.add("trained", trained);
  Manager run(checkpointer_, path_, {.incremental = true});
  run.save(1, state);
  gpu_.set_later(trained, 7);
  EXPECT_EQ(run.save_async(2, state).wait().bytes, 1 << 20);
  for (const View& view : {frozen, trained}) gpu_.set_later(view, 9);
  run.restore(state);
  EXPECT_TRUE(gpu_.download(frozen) == Bytes(6 << 20));
  EXPECT_TRUE(gpu_.download(trained) == Bytes(1 << 20, std::byte{7}));
}

TEST_F(Cuda, AnAsyncSaveHoldsWhatTheStreamHadBeforeItAndNothingLater) {
  for (const bool lazy : {false, true}) {
    const View large = gpu_.upload(Bytes(6 << 20));
    const View small = gpu_.upload(Bytes(8));
    State state = state_of(large);
    state.add("small", small);
    for (const View& view : {large, small}) gpu_.set_later(view, 7);
    Saving saving = checkpointer_.save_async(state, path_, {.overwrite = true, .lazy = lazy});
    gpu_.set_later(small, 9);
    saving.wait_staged();
    gpu_.set_later(large, 9);
    gpu_.download(large);
    saving.wait();
    checkpointer_.load(state, path_);
    EXPECT_TRUE(gpu_.download(large) == Bytes(6 << 20, std::byte{7}) &&
                gpu_.download(small) == Bytes(8, std::byte{7}));
  }
}

TEST_F(Cuda, OnceALazySaveIsStagedAnyStreamMayWrite) {
  Gpu side(Gpu::last_ordinal());
  const View large = gpu_.upload(Bytes(1 << 20));
  const View small = gpu_.upload(Bytes(8));
  const auto write_from_the_side = [&](View view) {
    view.location.stream = side.stream();
    side.set_later(view, 9);
    side.use([&] { CUDA(cuStreamSynchronize, side.stream()); });
  };
  State state = state_of(large);
  state.add("small", small);
  for (const View& view : {large, small}) gpu_.set_later(view, 7);
  Saving saving = checkpointer_.save_async(state, path_, {.lazy = true});
  write_from_the_side(small);
  saving.wait_staged();
  write_from_the_side(large);
  saving.wait();
  checkpointer_.load(state, path_);
  EXPECT_TRUE(gpu_.download(large) == Bytes(1 << 20, std::byte{7}) &&
              gpu_.download(small) == Bytes(8, std::byte{7}));
}

TEST_F(Cuda, AGatherBringsDeviceShardsToTheHost) {
  const Tensor tensor = {"w", DType::kF32, {1500, 1000}};
  const State state =
      gpu_.upload(Memory::filled({part_of(tensor, 1, 0, 2), part_of(tensor, 1, 1, 2)}));
  EXPECT_TRUE(holds_tensor(checkpointer_.gather(state).tensors.at("w"), tensor));
}

TEST_F(Cuda, CastsAndPaddingGiveWhatTheyDoOnTheHost) {
  checkpointer_.save(Memory::filled({whole({"w", DType::kF32, {700, 300}, 1, kTame})}).state,
                     path_);
  const auto load = [&](const State& blank) {
    State state = state_of(blank.shards()[0].view, {.padded = true});
    checkpointer_.load(state, path_);
  };
  const std::vector shards = {whole({"w", DType::kBF16, {1500, 512}})};
  const Memory on_host = Memory::blank(shards);
  Memory on_device = Memory::blank(shards);
  load(on_host.state);
  load(gpu_.upload(on_device));
  gpu_.download(on_device);
  EXPECT_TRUE(on_device.buffers == on_host.buffers && !on_host.is_blank());
}

TEST_F(Cuda, ACastThatOverflowsIsAnError) {
  checkpointer_.save(Memory::filled({whole({"w", DType::kF32, {700, 300}})}).state, path_);
  const Memory on_device = Memory::blank({whole({"w", DType::kF16, {700, 300}})});
  State state = gpu_.upload(on_device);
  EXPECT_TRUE(fails([&] { checkpointer_.load(state, path_); }, ErrorCode::kMismatch,
                    {"'w'", "too large for F16"}));
}

TEST_F(Cuda, TheCallersThreadIsLeftWithNoContext) {
  checkpointer_.save(state_of(gpu_.upload(Bytes(8))), path_);
  CUcontext context = nullptr;
  CUDA(cuCtxGetCurrent, &context);
  EXPECT_EQ(context, nullptr);
}

TEST_F(Cuda, AViewThatNamesTheWrongPlaceIsRefused) {
  View view = gpu_.upload(Bytes(8));
  ++view.location.device;
  const auto save = [&] { checkpointer_.save(state_of(view), path_); };
  EXPECT_TRUE(fails(save, ErrorCode::kInvalidArgument, {"'w'", "its memory is on device"}));
  Bytes host(8);
  view.data = host.data();
  EXPECT_TRUE(fails(save, ErrorCode::kInvalidArgument, {"'w'", "not in device memory"}));
}

TEST_F(Cuda, AStreamThatIsCapturingIsRefusedAndItsCaptureSurvives) {
  const State state = state_of(gpu_.upload(Bytes(8)));
  gpu_.use([&] { CUDA(cuStreamBeginCapture, gpu_.stream(), CU_STREAM_CAPTURE_MODE_GLOBAL); });
  EXPECT_TRUE(
      fails([&] { checkpointer_.save(state, path_); }, ErrorCode::kInvalidArgument, {"capturing"}));
  CUgraph graph = nullptr;
  gpu_.use([&] { CUDA(cuStreamEndCapture, gpu_.stream(), &graph); });
}

}  // namespace
}  // namespace shardkeep::test
