#pragma once

// A small language model that predicts a letter from the four before it: an embedding, a gated MLP
// and a softmax. It knows nothing about checkpoints.
//
// The MLP's hidden units are split among tensor-parallel ranks. Data-parallel ranks split each
// batch, and Adam's moments as ZeRO does.

#include <mpi.h>

#include <cstdint>
#include <string>
#include <vector>

/// Rows of a matrix, as they lie in a rank's one flat buffer of weights.
struct Block {
  std::int64_t size() const { return rows * columns; }

  std::string name;
  std::int64_t all_rows = 0;  ///< Of the whole matrix.
  std::int64_t columns = 0;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::int64_t start = 0;  ///< In the buffer.
};

class Model {
 public:
  /// The job's size must be a multiple of `tensor_parallel`.
  explicit Model(int tensor_parallel);

  /// The forward and backward pass, which only reads the weights.
  std::vector<float> gradient() const;

  /// The optimizer's step.
  void update(const std::vector<float>& gradient);

  /// The mean loss over the whole text.
  float loss();

  /// A hash of every weight and moment and its place in its matrix, whatever the layout.
  std::uint64_t fingerprint() const;

  std::vector<Block> blocks;  ///< The embedding, then gate, up and down.
  std::vector<float> weights;

  /// Adam's moments, for this rank's run of `weights`.
  std::int64_t run_start = 0;
  std::vector<float> mean;
  std::vector<float> variance;

  std::int64_t step = 0;

 private:
  /// The loss of predicting one letter. Adds its gradient to `gradient`.
  float predict(std::size_t position, std::vector<float>& gradient) const;

  MPI_Comm tensor_group_ = MPI_COMM_NULL;
  MPI_Comm data_group_ = MPI_COMM_NULL;
  int tensor_rank_ = 0;
  int data_rank_ = 0;
  int data_ranks_ = 1;
};
