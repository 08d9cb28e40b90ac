if(NOT (MPI_CXX_FOUND AND SHARDKEEP_HAS_CUDA AND SHARDKEEP_TOOLS))
  message(FATAL_ERROR "The tests need MPI, cuda.h and the tools; scripts/test installs them")
endif()
find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize")
  set(sanitized ON)
endif()

add_library(test_support STATIC
            support/checks.cc support/faulty_storage.cc support/model.cc support/random.cc)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC shardkeep shardkeep_internal GTest::gtest rapidcheck)

function(add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
endfunction()

add_test_program(unit_tests
  tensor/box_test.cc tensor/cast_test.cc tensor/copy_test.cc tensor/merge_test.cc
  codec/value_test.cc plan/plan_test.cc formats/native_test.cc
  engine/pipeline_test.cc engine/single_process_test.cc convert/convert_test.cc)
target_link_libraries(unit_tests PRIVATE shardkeep_convert hwy::hwy GTest::gtest_main)
add_test(NAME unit COMMAND unit_tests)

# This one replaces some system calls, so it is a program of its own.
add_test_program(posix_tests storage/posix_test.cc)
target_link_libraries(posix_tests PRIVATE GTest::gtest_main)
add_test(NAME posix COMMAND posix_tests)

add_test_program(mpi_tests support/job.cc comm/mpi_test.cc
  engine/bad_input_test.cc engine/fault_test.cc engine/reshard_test.cc)
target_link_libraries(mpi_tests PRIVATE shardkeep::mpi)
add_test(NAME mpi COMMAND ${PROJECT_SOURCE_DIR}/scripts/mpirun 8 $<TARGET_FILE:mpi_tests>)
# Open MPI leaks by design, and its own threads are not instrumented.
set_tests_properties(mpi PROPERTIES ENVIRONMENT
  "ASAN_OPTIONS=detect_leaks=0;TSAN_OPTIONS=ignore_noninstrumented_modules=1 detect_deadlocks=0")

add_library(simulated_cuda SHARED device/simulator/api.cc device/simulator/machine.cc)
target_include_directories(simulated_cuda PUBLIC .)
target_include_directories(simulated_cuda SYSTEM PUBLIC ${CUDA_INCLUDE_DIR})
set_target_properties(simulated_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/simulator)
add_test_program(cuda_tests device/gpu.cc device/cuda_test.cc device/simulated_cuda_test.cc)
target_include_directories(cuda_tests SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
target_link_libraries(cuda_tests PRIVATE GTest::gtest_main ${CMAKE_DL_LIBS})
add_dependencies(cuda_tests simulated_cuda)
add_test(NAME cuda_simulated COMMAND cuda_tests)
set_tests_properties(cuda_simulated PROPERTIES ENVIRONMENT_MODIFICATION
  LD_LIBRARY_PATH=path_list_prepend:${CMAKE_CURRENT_BINARY_DIR}/simulator)
if(EXISTS /dev/nvidiactl AND NOT sanitized)
  add_test(NAME cuda_real COMMAND cuda_tests --gtest_filter=Cuda.*)
endif()

# These measure resident memory, which a sanitizer multiplies.
if(NOT sanitized)
  add_test_program(large_tests engine/large_test.cc)
  target_link_libraries(large_tests PRIVATE GTest::gtest_main)
  add_test(NAME large COMMAND large_tests)
endif()

get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES TIMEOUT 900)
