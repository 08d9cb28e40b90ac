#include "model.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>
#include <string_view>

namespace {

constexpr std::string_view kText =
    "a long run is bound to be cut short at some point so it writes down all that it knows every "
    "few minutes each worker holds only a slice of the whole and writes only that slice when the "
    "run starts again there may be more workers than before or fewer and each of them reads just "
    "the part that has become its own nothing is gathered in one place and nothing is lost on the "
    "way so the numbers go on falling as if there had never been a pause at all";

constexpr std::int64_t kLetters = 27;
constexpr std::int64_t kContext = 4;
constexpr std::int64_t kWidth = 24;
constexpr std::int64_t kHidden = 100;
constexpr std::int64_t kBatch = 48;
constexpr float kRate = 0.01F;

std::int64_t letter_at(std::size_t position) {
  const char letter = kText[position % kText.size()];
  return letter == ' ' ? 0 : letter - 'a' + 1;
}

std::uint64_t mix(std::uint64_t seed, std::uint64_t number) {
  const std::uint64_t bits = (seed ^ (seed >> 32) ^ number) * 0x9e3779b97f4a7c15;
  return (bits ^ (bits >> 29)) * 0xbf58476d1ce4e5b9;
}

/// A hash of where element `i` of a block is in the model.
std::uint64_t place_of(const Block& block, std::int64_t i) {
  return mix(mix(block.all_rows, 0), block.first_row * block.columns + i);
}

void sum_over(MPI_Comm group, std::span<float> numbers) {
  MPI_Allreduce(MPI_IN_PLACE, numbers.data(), static_cast<int>(numbers.size()), MPI_FLOAT, MPI_SUM,
                group);
}

template <typename Floats>
auto row_of(Floats& buffer, const Block& block, std::int64_t row) {
  return std::span(buffer).subspan(block.start + row * block.columns, block.columns);
}

float dot(std::span<const float> a, std::span<const float> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0F);
}

void add_scaled(std::span<float> to, float scale, std::span<const float> from) {
  for (std::size_t i = 0; i < to.size(); ++i) to[i] += scale * from[i];
}

}  // namespace

Model::Model(int tensor_parallel) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  tensor_rank_ = rank % tensor_parallel;
  data_rank_ = rank / tensor_parallel;
  MPI_Comm_split(MPI_COMM_WORLD, data_rank_, rank, &tensor_group_);
  MPI_Comm_split(MPI_COMM_WORLD, tensor_rank_, rank, &data_group_);
  MPI_Comm_size(data_group_, &data_ranks_);

  const std::int64_t first = kHidden * tensor_rank_ / tensor_parallel;
  const std::int64_t units = kHidden * (tensor_rank_ + 1) / tensor_parallel - first;
  blocks = {{"embedding", kContext * kLetters, kWidth, 0, kContext * kLetters},
            {"mlp.gate_up", 2 * kHidden, kWidth, first, units},
            {"mlp.gate_up", 2 * kHidden, kWidth, kHidden + first, units},
            {"mlp.down", kHidden, kLetters, first, units}};
  for (Block& block : blocks) {
    block.start = std::ssize(weights);
    for (std::int64_t i = 0; i < block.size(); ++i) {
      weights.push_back((static_cast<float>(place_of(block, i) >> 40) * 0x1p-24F - 0.5F) * 0.5F);
    }
  }
  run_start = std::ssize(weights) * data_rank_ / data_ranks_;
  mean.resize(std::ssize(weights) * (data_rank_ + 1) / data_ranks_ - run_start);
  variance.resize(mean.size());
}

float Model::predict(std::size_t position, std::vector<float>& gradient) const {
  const Block& embedding = blocks[0];
  const Block& gate = blocks[1];
  const Block& up = blocks[2];
  const Block& down = blocks[3];
  const auto context_row = [&](std::int64_t i) { return i * kLetters + letter_at(position + i); };
  const auto sigmoid = [](float x) { return 1 / (1 + std::exp(-x)); };

  std::vector<float> input(kWidth);
  for (std::int64_t i = 0; i < kContext; ++i)
    add_scaled(input, 1, row_of(weights, embedding, context_row(i)));
  std::vector<float> gates(gate.rows);
  std::vector<float> ups(gate.rows);
  std::vector<float> output(kLetters);
  for (std::int64_t unit = 0; unit < gate.rows; ++unit) {
    gates[unit] = dot(row_of(weights, gate, unit), input);
    ups[unit] = dot(row_of(weights, up, unit), input);
    add_scaled(output, gates[unit] * sigmoid(gates[unit]) * ups[unit], row_of(weights, down, unit));
  }
  sum_over(tensor_group_, output);
  const float top = std::ranges::max(output);
  for (float& score : output) score = std::exp(score - top);
  const float total = std::reduce(output.begin(), output.end());
  for (float& score : output) score /= total;
  const float loss = -std::log(output[letter_at(position + kContext)]);

  output[letter_at(position + kContext)] -= 1;  // Now the gradient of the scores.
  std::vector<float> input_gradient(kWidth);
  for (std::int64_t unit = 0; unit < gate.rows; ++unit) {
    const float open = sigmoid(gates[unit]);
    const float back = dot(row_of(weights, down, unit), output);
    const float to_up = back * gates[unit] * open;
    const float to_gate = back * ups[unit] * open * (1 + gates[unit] * (1 - open));
    add_scaled(row_of(gradient, down, unit), gates[unit] * open * ups[unit], output);
    add_scaled(row_of(gradient, gate, unit), to_gate, input);
    add_scaled(row_of(gradient, up, unit), to_up, input);
    add_scaled(input_gradient, to_gate, row_of(weights, gate, unit));
    add_scaled(input_gradient, to_up, row_of(weights, up, unit));
  }
  for (std::int64_t i = 0; i < kContext; ++i) {
    add_scaled(row_of(gradient, embedding, context_row(i)), 1, input_gradient);
  }
  return loss;
}

std::vector<float> Model::gradient() const {
  std::vector<float> gradient(weights.size());
  for (std::int64_t sample = data_rank_; sample < kBatch; sample += data_ranks_) {
    predict(mix(mix(step, 1), sample) >> 40, gradient);
  }
  // Every rank has the embedding, so its gradient is summed over all, and its replicas stay equal.
  sum_over(MPI_COMM_WORLD, std::span(gradient).first(blocks[0].size()));
  sum_over(data_group_, std::span(gradient).subspan(blocks[0].size()));
  return gradient;
}

void Model::update(const std::vector<float>& gradient) {
  const auto steps = static_cast<float>(++step);
  std::vector<float> change(weights.size());
  for (std::size_t i = 0; i < mean.size(); ++i) {
    const float slope = gradient[run_start + i] / kBatch;
    mean[i] += 0.1F * (slope - mean[i]);
    variance[i] += 0.01F * (slope * slope - variance[i]);
    change[run_start + i] = mean[i] / (1 - std::pow(0.9F, steps)) /
                            (std::sqrt(variance[i] / (1 - std::pow(0.99F, steps))) + 1e-8F);
  }
  sum_over(data_group_, change);
  add_scaled(weights, -kRate, change);
}

float Model::loss() {
  std::vector<float> unused(weights.size());
  float total = 0;
  for (std::size_t position = 0; position < kText.size(); ++position)
    total += predict(position, unused);
  return total / kText.size();
}

std::uint64_t Model::fingerprint() const {
  std::uint64_t sum = 0;
  for (const Block& block : blocks) {
    if (&block == blocks.data() && tensor_rank_ > 0) continue;  // Count a replica once.
    for (std::int64_t i = 0; i < block.size(); ++i) {
      const std::int64_t own = block.start + i - run_start;
      if (own < 0 || own >= std::ssize(mean)) continue;
      std::uint64_t hash = place_of(block, i);
      for (const float number : {weights[block.start + i], mean[own], variance[own]}) {
        hash = mix(hash, std::bit_cast<std::uint32_t>(number));
      }
      sum += hash;
    }
  }
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  return sum;
}
