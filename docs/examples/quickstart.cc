// One process saves a matrix and a step counter, then loads two rows of the matrix.
// Usage: example-quickstart PATH

#include <shardkeep/shardkeep.h>

#include <iostream>
#include <vector>

int main(int argc, char** argv) try {
  const std::filesystem::path path = argc > 1 ? argv[1] : "quickstart-checkpoint";
  shardkeep::Checkpointer checkpointer;

  std::vector<float> weight = {0, 1, 2, 3, 4, 5, 6, 7};
  shardkeep::State state;
  state.add("weight", {.data = weight.data(), .dtype = shardkeep::DType::kF32, .shape = {4, 2}});
  state.set("step", 1000);
  checkpointer.save(state, path, {.overwrite = true});

  std::vector<double> rows(4);
  shardkeep::State wanted;
  wanted.add("weight", {.data = rows.data(), .dtype = shardkeep::DType::kF64, .shape = {2, 2}},
             {.global_shape = {4, 2}, .offset = {2, 0}});
  wanted.set("step", 0);  // A placeholder asks for the value.
  checkpointer.load(wanted, path);

  std::cout << "step " << wanted.get<int>("step") << ", rows 2 and 3:";
  for (const double number : rows) std::cout << ' ' << number;
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
