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
  std::string path, generator_text;
  int rank, ranks, device;
  std::int64_t n, h, d, ffn, hidden, last;
  void *rows, *pointer, *stream;
  ncclComm* comm;
  std::vector<int> ranks_in_comm;

  static void train() {}
  static void forward_and_backward() {}
  static void optimizer_step() {}
  static void show(std::string_view, std::int64_t, std::int64_t) {}
  static void write_log(shardkeep::LogLevel, std::string_view) {}
  static shardkeep::View weight_of(shardkeep::megatron::Index) { return {}; }
  static shardkeep::View moments_of(shardkeep::megatron::Index) { return {}; }
  static std::int64_t first_element_of(shardkeep::megatron::Index) { return 0; }
};
