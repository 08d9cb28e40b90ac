// Counts up to a step, carrying on from wherever the last job got to. SIGTERM makes it save and
// stop. Usage: example-resume ROOT LAST_STEP

#include <shardkeep/shardkeep.h>

#include <csignal>
#include <iostream>

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: example-resume ROOT LAST_STEP");
  const std::int64_t last = std::stoll(argv[2]);
  shardkeep::Checkpointer checkpointer;
  shardkeep::Manager manager(checkpointer, argv[1], {.keep = 2, .save_on_signals = {SIGTERM}});

  std::int64_t sum = 0;
  shardkeep::State state;
  state.add("sum", {.data = &sum, .dtype = shardkeep::DType::kI64, .shape = {}});

  const shardkeep::RestoreReport restored = manager.restore(state, {.fall_back = true});
  for (const std::string& warning : restored.warnings) std::cerr << warning << '\n';
  std::int64_t step = restored.step.value_or(0);
  std::cout << "from step " << step << '\n' << std::flush;

  shardkeep::Saving saving;
  for (bool stopping = step >= last; !stopping;) {
    sum += ++step;
    stopping = manager.save_requested() || step == last;
    if (!stopping && step % 1000 != 0) continue;
    saving.wait();  // This is where the failure of the last one would be thrown.
    saving = manager.save_async(step, state);
  }
  saving.wait();
  std::cout << "to step " << step << ", sum " << sum << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
