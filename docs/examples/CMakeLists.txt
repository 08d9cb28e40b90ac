# This folder also builds by itself against an installed Shardkeep, as your own project would.
cmake_minimum_required(VERSION 3.25)
project(shardkeep_examples LANGUAGES CXX)
if(PROJECT_IS_TOP_LEVEL)
  find_package(shardkeep REQUIRED OPTIONAL_COMPONENTS mpi)
endif()

add_executable(example-quickstart quickstart.cc)
target_link_libraries(example-quickstart PRIVATE shardkeep::shardkeep)

add_executable(example-resume resume.cc)
target_link_libraries(example-resume PRIVATE shardkeep::shardkeep)

if(TARGET shardkeep::mpi)
  add_executable(example-reshard reshard.cc)
  target_link_libraries(example-reshard PRIVATE shardkeep::mpi)
  add_executable(example-train train.cc model.cc on_host.cc)
  target_link_libraries(example-train PRIVATE shardkeep::mpi)

  if(PROJECT_IS_TOP_LEVEL)
    find_package(CUDAToolkit QUIET)
  endif()
  if(TARGET CUDA::cuda_driver)
    add_executable(example-train-cuda train.cc model.cc on_gpu.cc)
    target_link_libraries(example-train-cuda PRIVATE shardkeep::mpi CUDA::cuda_driver)
  endif()
endif()
