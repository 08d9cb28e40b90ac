#pragma once

// The rest of the trainer that the manual's C++ samples are taken from.

#include <shardkeep/megatron.h>
#include <shardkeep/mpi.h>
#include <shardkeep/nccl.h>
#include <shardkeep/shardkeep.h>

#include <csignal>
#include <string>
#include <vector>

struct Surroundings {
  shardkeep::Checkpointer checkpointer;
  shardkeep::State state;
  shardkeep::View fused, batch;
  std::string path;
  int rank, ranks, device;
  std::int64_t n, h, d, ffn, hidden;
  void *rows, *pointer, *stream;
  ncclComm* comm;
  std::vector<int> ranks_in_comm;

  static void train() {}
  static void forward_and_backward() {}
  static void optimizer_step() {}
  static shardkeep::View weight_of(shardkeep::megatron::Index) { return {}; }
};
