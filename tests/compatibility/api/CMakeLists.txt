cmake_minimum_required(VERSION 3.25)
project(shardkeep_api LANGUAGES CXX)
if(PROJECT_IS_TOP_LEVEL)
  find_package(shardkeep 0.1 REQUIRED COMPONENTS mpi nccl)
endif()

add_executable(api api.cc)
target_link_libraries(api PRIVATE shardkeep::shardkeep shardkeep::mpi shardkeep::nccl)
