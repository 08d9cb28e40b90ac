if(NOT (MPI_CXX_FOUND AND SHARDKEEP_HAS_CUDA AND NVTX_INCLUDE_DIR AND SHARDKEEP_S3 AND SHARDKEEP_TOOLS))
  message(FATAL_ERROR "The tests need MPI, cuda.h, NVTX, S3 and the tools; scripts/test installs them")
endif()
find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize")
  set(sanitized ON)
endif()

add_library(test_support STATIC
            support/checks.cc support/cluster.cc support/faulty_storage.cc support/model.cc
            support/random.cc
            support/sampler.cc support/simulated_disk.cc support/simulated_network.cc
            support/simulation.cc support/turns.cc support/versions.cc comm/conformance.cc)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC shardkeep shardkeep_internal GTest::gtest rapidcheck)
unify(test_support)

# All that ctest runs.
add_custom_target(test_programs)

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  add_dependencies(test_programs ${name})
  unify(${name})
endfunction()

add_test_program(unit_tests
  tensor/box_test.cc tensor/cast_test.cc tensor/copy_test.cc tensor/merge_test.cc
  tensor/sample_test.cc codec/cascade_test.cc codec/chunk_codec_test.cc codec/value_test.cc
  plan/megatron_test.cc plan/plan_test.cc
  plan/run_test.cc formats/limits_test.cc engine/compression_test.cc
  formats/native_test.cc device/host_memory_test.cc engine/async_test.cc engine/manager_test.cc
  engine/observer_test.cc engine/opening_test.cc engine/pipeline_test.cc
  engine/single_process_test.cc convert/convert_test.cc formats/stored_array_test.cc
  engine/best_steps_test.cc engine/incremental_test.cc engine/rename_test.cc
  codec/checksum_copy_test.cc engine/mapped_read_test.cc)
target_include_directories(unit_tests SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
target_link_libraries(unit_tests PRIVATE shardkeep_convert hwy::hwy GTest::gtest_main)
add_test(NAME unit COMMAND unit_tests)

# Simulated ranks take turns, so ThreadSanitizer has nothing to find, and is slow with so many.
if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize=thread")
  set_source_files_properties(compatibility/golden_test.cc PROPERTIES COMPILE_DEFINITIONS
                              SHARDKEEP_GOLDEN="${CMAKE_CURRENT_SOURCE_DIR}/compatibility/golden")
  add_test_program(simulated_tests comm/tree_test.cc plan/router_test.cc engine/direct_read_test.cc
                   engine/incremental_ranks_test.cc tiers/restore_test.cc
                   engine/many_ranks_test.cc compatibility/golden_test.cc)
  target_link_libraries(simulated_tests PRIVATE shardkeep_convert GTest::gtest_main)
  add_test(NAME simulated_ranks COMMAND simulated_tests)

  add_test_program(safety_tests safety/crash_test.cc safety/damage_test.cc safety/race_test.cc)
  target_link_libraries(safety_tests PRIVATE shardkeep_convert GTest::gtest_main)
  add_test(NAME safety COMMAND safety_tests)
endif()

add_test_program(storage_tests storage/back_ends_test.cc storage/conformance.cc)
target_link_libraries(storage_tests PRIVATE GTest::gtest_main)
add_test(NAME storage COMMAND storage_tests --gtest_filter=-Bucket/*)

# This one replaces some system calls, so it is a program of its own.
add_test_program(posix_tests storage/posix_test.cc storage/huge_pages_test.cc safety/mount_test.cc)
target_link_libraries(posix_tests PRIVATE GTest::gtest_main)
add_test(NAME posix COMMAND posix_tests)

add_library(simulated_cuda SHARED device/simulator/api.cc device/simulator/machine.cc)
target_include_directories(simulated_cuda PUBLIC .)
target_include_directories(simulated_cuda SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/simulator)
add_library(simulated_nccl SHARED device/simulator/nccl.cc)
target_link_libraries(simulated_nccl PUBLIC simulated_cuda)
set_target_properties(simulated_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/simulator)

add_library(test_gpu STATIC device/gpu.cc)
target_include_directories(test_gpu SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
target_link_libraries(test_gpu PUBLIC test_support ${CMAKE_DL_LIBS})

add_test_program(mpi_tests support/job.cc comm/mpi_test.cc comm/nccl_test.cc
  engine/async_job_test.cc engine/bad_input_test.cc engine/fault_test.cc engine/gather_test.cc
  engine/foreign_test.cc engine/manager_job_test.cc engine/read_once_test.cc
  engine/remote_read_test.cc engine/replica_check_test.cc engine/reshard_test.cc
  tiers/history_test.cc tiers/upload_test.cc)
target_link_libraries(mpi_tests PRIVATE shardkeep::mpi shardkeep::nccl shardkeep_convert
                      simulated_nccl test_gpu)
set(on_ranks ${PROJECT_SOURCE_DIR}/scripts/mpirun 8 $<TARGET_FILE:mpi_tests>)
add_test(NAME mpi COMMAND ${on_ranks})
add_test(NAME mpi_thread_multiple 
         COMMAND ${on_ranks} --thread-multiple --gtest_filter=AsyncJob.*:ManagerJob.*:TieredJob.*)
# Open MPI leaks by design, and its own threads are not instrumented.
set_tests_properties(mpi mpi_thread_multiple PROPERTIES ENVIRONMENT
  "ASAN_OPTIONS=detect_leaks=0;TSAN_OPTIONS=ignore_noninstrumented_modules=1 detect_deadlocks=0")

if(SHARDKEEP_EXAMPLES)
  set(examples ${PROJECT_SOURCE_DIR}/docs/examples)
  add_executable(train_on_simulator ${examples}/train.cc ${examples}/model.cc ${examples}/on_gpu.cc)
  target_link_libraries(train_on_simulator PRIVATE shardkeep::mpi simulated_cuda)
endif()

add_test_program(cuda_tests device/cuda_test.cc device/simulated_cuda_test.cc)
target_link_libraries(cuda_tests PRIVATE test_gpu GTest::gtest_main)
add_dependencies(cuda_tests simulated_cuda)
add_test(NAME cuda_simulated COMMAND cuda_tests)
set_tests_properties(cuda_simulated PROPERTIES ENVIRONMENT_MODIFICATION
  LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/simulator)
if(EXISTS /dev/nvidiactl AND NOT sanitized)
  add_test(NAME cuda_real COMMAND cuda_tests --gtest_filter=Cuda.*)
endif()

# These measure memory or take much of it, and a sanitizer multiplies that.
if(NOT sanitized)
  add_test_program(large_tests engine/large_test.cc plan/save_plan_test.cc)
  target_link_libraries(large_tests PRIVATE GTest::gtest_main)
  add_test(NAME large COMMAND large_tests)

  add_test_program(victim safety/victim.cc)
  target_link_libraries(victim PRIVATE shardkeep::mpi)

  # Objects, and not a library, so that they take the place of those that they replace.
  add_executable(bench-scale ${PROJECT_SOURCE_DIR}/benchmarks/scale.cc
                 support/simulated_network.cc support/simulation.cc support/turns.cc
                 scale/heap.cc scale/hollow.cc scale/late_reader.cc scale/meter.cc
                 scale/workloads.cc)
  target_include_directories(bench-scale PRIVATE .)
  target_link_libraries(bench-scale PRIVATE shardkeep_convert shardkeep::mpi CLI11::CLI11
                        nlohmann_json::nlohmann_json)
endif()

# A test builds it against the installed package. It is declared here for the linter.
add_subdirectory(compatibility/api EXCLUDE_FROM_ALL)

# It is declared in any build, so that the linter knows its definition.
add_library(fuzz_pytorch OBJECT EXCLUDE_FROM_ALL fuzz/pytorch_targets.cc)
target_link_libraries(fuzz_pytorch PRIVATE test_support)
target_compile_definitions(fuzz_pytorch
                           PRIVATE SHARDKEEP_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")

if(sanitized AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_test_program(fuzz fuzz/fuzz.cc fuzz/no_checksums.cc fuzz/targets.cc)
  target_sources(fuzz PRIVATE fuzz/map_target.cc)
  target_include_directories(fuzz SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
  target_link_libraries(fuzz PRIVATE fuzz_pytorch shardkeep_cli -fsanitize=fuzzer)
  add_test(NAME fuzz_seeds COMMAND fuzz --seeds)
endif()

get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES TIMEOUT 1800)
set_tests_properties(mpi PROPERTIES COST 1)  # It takes longest, so it starts first.
