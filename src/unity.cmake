# unify(TARGET) compiles the sources of a target in batches of up to ten from one folder, so that
# their headers are parsed once. Private names must therefore be unique within a folder. A source
# is compiled alone if it has flags of its own, or the property SKIP_UNITY_BUILD_INCLUSION.
#
# CMake's own unity files include by absolute path, which keeps two checkouts from sharing objects
# through ccache.
function(unify target)
  if(NOT SHARDKEEP_UNITY)
    return()
  endif()
  get_target_property(sources ${target} SOURCES)
  set(units)
  set(batches)
  foreach(source ${sources})
    set(alone)
    foreach(property COMPILE_OPTIONS COMPILE_DEFINITIONS SKIP_UNITY_BUILD_INCLUSION)
      get_property(value SOURCE ${source} PROPERTY ${property})
      string(APPEND alone "${value}")
    endforeach()
    if(alone)
      list(APPEND units ${source})
      continue()
    endif()

    cmake_path(ABSOLUTE_PATH source)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER ${folder} folder)
    list(LENGTH earlier_in_${folder} position)
    list(APPEND earlier_in_${folder} ${source})
    math(EXPR number "${position} / 10")
    string(REGEX REPLACE "^(src|tests)/(.*)" "\\2" included ${source})
    string(APPEND text_of_${folder}_${number} "#include \"${included}\"\n")
    list(APPEND batches ${folder}_${number})
  endforeach()

  list(REMOVE_DUPLICATES batches)
  foreach(batch ${batches})
    set(unit ${CMAKE_CURRENT_BINARY_DIR}/unity/${target}/${batch}.cc)
    file(CONFIGURE OUTPUT ${unit} CONTENT "${text_of_${batch}}")
    list(APPEND units ${unit})
  endforeach()
  set_target_properties(${target} PROPERTIES SOURCES "${units}")
  # GCC takes an included source for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endfunction()
