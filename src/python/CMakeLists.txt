execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir COMMAND_ERROR_IS_FATAL ANY
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
nanobind_add_module(_core NB_SUPPRESS_WARNINGS NB_DOMAIN shardkeep NOMINSIZE ${sources})
unify(_core)
target_compile_options(nanobind-static PRIVATE -w)
target_link_libraries(_core PRIVATE shardkeep shardkeep_convert shardkeep_internal)
target_compile_definitions(_core PRIVATE SHARDKEEP_VERSION="${PROJECT_VERSION}")
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_core PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  install(TARGETS _core DESTINATION shardkeep COMPONENT python)
  install(TARGETS ckpt-convert ckpt-inspect DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()  # The tests import the package from the build folder.
  set(package ${PROJECT_BINARY_DIR}/python/shardkeep)
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
  file(GLOB_RECURSE names CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep
       shardkeep/*.py)
  foreach(name ${names})
    cmake_path(GET name PARENT_PATH folder)
    file(MAKE_DIRECTORY ${package}/${folder})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/shardkeep/${name} ${package}/${name} SYMBOLIC)
  endforeach()
endif()
