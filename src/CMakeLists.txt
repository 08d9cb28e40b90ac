# Internal headers and what they include: for the library, its tools and its tests.
add_library(shardkeep_internal INTERFACE)
target_include_directories(shardkeep_internal INTERFACE . ${PROJECT_SOURCE_DIR}/include)
target_include_directories(shardkeep_internal SYSTEM INTERFACE
                           ${PROJECT_BINARY_DIR}/format ${FLATBUFFERS_INCLUDE_DIR})
target_link_libraries(shardkeep_internal INTERFACE fmt::fmt)
if(fmt_VERSION VERSION_GREATER_EQUAL 12)  # Its core.h has fmt::format only on request.
  target_compile_definitions(shardkeep_internal INTERFACE FMT_DEPRECATED_HEAVY_CORE)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS
     base/*.cc tensor/*.cc codec/*.cc plan/*.cc storage/*.cc device/*.cc formats/*.cc engine/*.cc)
list(FILTER sources EXCLUDE REGEX "/(cuda_[a-z]+|s3/[a-z]+)\\.cc$")
add_library(shardkeep ${sources} comm/relay.cc comm/single_process.cc comm/tree_communicator.cc)
add_library(shardkeep::shardkeep ALIAS shardkeep)
add_dependencies(shardkeep shardkeep_schemas)
target_compile_features(shardkeep PUBLIC cxx_std_20)
target_include_directories(shardkeep PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(shardkeep SYSTEM PRIVATE
                           ${XXHASH_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR} ${LIBDEFLATE_INCLUDE_DIR})
target_link_libraries(shardkeep PRIVATE
  $<BUILD_INTERFACE:shardkeep_internal> $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>
  fmt::fmt hwy::hwy ${XXHASH_LIBRARY} ${ZSTD_LIBRARY} ${LIBDEFLATE_LIBRARY} ZLIB::ZLIB
  Threads::Threads ${CMAKE_DL_LIBS})
set(libraries shardkeep)

if(SHARDKEEP_FUZZ)  # Only the code that looks into files guides the fuzzer.
  list(FILTER sources INCLUDE REGEX "/src/(base|codec|formats|plan|tensor)/")
  list(FILTER sources EXCLUDE REGEX "/(cast|copy|copy_kernels|router|wire)\\.cc$")
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
endif()

include(CheckLibraryExists)
check_library_exists(${XXHASH_LIBRARY} XXH3_64bits_dispatch "" XXHASH_HAS_DISPATCH)
if(XXHASH_HAS_DISPATCH AND EXISTS ${XXHASH_INCLUDE_DIR}/xxh_x86dispatch.h)
  target_compile_definitions(shardkeep PRIVATE SHARDKEEP_XXHASH_DISPATCH)
endif()

if(SHARDKEEP_HAS_CUDA)
  set(sources device/cuda_context.cc device/cuda_device.cc device/cuda_driver.cc)
  target_sources(shardkeep PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS "-idirafter${CUDA_INCLUDE_DIR}")

  add_library(shardkeep_nccl comm/nccl_transport.cc)
  add_library(shardkeep::nccl ALIAS shardkeep_nccl)
  set_target_properties(shardkeep_nccl PROPERTIES EXPORT_NAME nccl)
  target_link_libraries(shardkeep_nccl PUBLIC shardkeep
                        PRIVATE $<BUILD_INTERFACE:shardkeep_internal> fmt::fmt ${CMAKE_DL_LIBS})
  list(APPEND libraries shardkeep_nccl)
else()
  target_sources(shardkeep PRIVATE device/cuda_absent.cc)
endif()

if(SHARDKEEP_S3)
  file(GLOB sources CONFIGURE_DEPENDS storage/s3/*.cc)
  list(FILTER sources EXCLUDE REGEX "/absent\\.cc$")
  target_sources(shardkeep PRIVATE ${sources})
  target_link_libraries(shardkeep PRIVATE AWS::aws-c-s3)
  # The library is static, so a program that links it needs these too.
  install(DIRECTORY ${aws_prefix}/ DESTINATION ${CMAKE_INSTALL_LIBDIR}/shardkeep/awscrt)
else()
  target_sources(shardkeep PRIVATE storage/s3/absent.cc)
endif()

if(NVTX_INCLUDE_DIR)
  set_source_files_properties(device/nvtx.cc PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_NVTX
                              COMPILE_OPTIONS "-idirafter${NVTX_INCLUDE_DIR}")
endif()

# Highway includes each of these files again for every instruction set.
set(alone codec/cascade_level.cc codec/checksum_copy.cc codec/planes.cc tensor/cast.cc
    tensor/copy_kernels.cc)
# These set macros before they include a header.
list(APPEND alone codec/chunk_codec.cc codec/decompress.cc)
# The fuzzer and the scale benchmark link objects of their own in place of these.
list(APPEND alone codec/checksum.cc codec/crc32.cc engine/pipeline/flows.cc
     engine/pipeline/pipeline.cc engine/save/view_reader.cc)
set_source_files_properties(${alone} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
unify(shardkeep)

if(MPI_CXX_FOUND)
  add_library(shardkeep_mpi comm/mpi_communicator.cc)
  add_library(shardkeep::mpi ALIAS shardkeep_mpi)
  set_target_properties(shardkeep_mpi PROPERTIES EXPORT_NAME mpi)
  target_link_libraries(shardkeep_mpi PUBLIC shardkeep MPI::MPI_CXX
                        PRIVATE $<BUILD_INTERFACE:shardkeep_internal> fmt::fmt)
  list(APPEND libraries shardkeep_mpi)
endif()

if(SHARDKEEP_TOOLS OR SHARDKEEP_PYTHON)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS convert/*.cc)
  add_library(shardkeep_convert STATIC ${sources})
  target_link_libraries(shardkeep_convert PUBLIC shardkeep shardkeep_internal
                        PRIVATE nlohmann_json::nlohmann_json)
  include(convert/megatron/families.cmake)
  target_include_directories(shardkeep_convert PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/families)
  if(SHARDKEEP_FUZZ)
    list(FILTER sources INCLUDE REGEX "/convert/megatron/")
    set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  endif()
  unify(shardkeep_convert)
endif()

if(SHARDKEEP_TOOLS)
  add_library(shardkeep_cli STATIC cli/command.cc cli/list.cc cli/progress.cc)
  target_compile_definitions(shardkeep_cli PRIVATE SHARDKEEP_VERSION="${PROJECT_VERSION}")
  target_link_libraries(shardkeep_cli PUBLIC shardkeep_convert CLI11::CLI11
                        PRIVATE nlohmann_json::nlohmann_json)
  foreach(tool convert inspect)
    add_executable(ckpt-${tool} cli/ckpt_${tool}.cc)
    target_link_libraries(ckpt-${tool} PRIVATE shardkeep_cli)
    set_target_properties(ckpt-${tool} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                          INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
    install(TARGETS ckpt-${tool})
  endforeach()
  target_sources(ckpt-convert PRIVATE cli/convert_arguments.cc cli/launch.cc)
  if(MPI_CXX_FOUND)
    target_link_libraries(ckpt-convert PRIVATE shardkeep::mpi)
    set_source_files_properties(cli/launch.cc PROPERTIES COMPILE_DEFINITIONS SHARDKEEP_WITH_MPI)
  endif()
  foreach(target shardkeep_cli ckpt-convert)
    unify(${target})
  endforeach()
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/shardkeep)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE)
foreach(library ${libraries})
  install(TARGETS ${library} EXPORT ${library} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT ${library} NAMESPACE shardkeep:: FILE ${library}-targets.cmake
          DESTINATION ${package_dir})
endforeach()
write_basic_package_version_file(shardkeep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES shardkeep-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/shardkeep-config-version.cmake
        DESTINATION ${package_dir})
