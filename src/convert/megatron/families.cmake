# Writes the files of families/ as the items of a C++ list, which map_file.cc includes.

# A checkpoint with no model_type is of the first of these whose `detect` holds.
set(names deepseek_v3 gpt_oss glm4_moe qwen2_moe qwen3_moe mixtral qwen3 smollm3
          qwen2 mistral llama)

file(GLOB files CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/families/*.map)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
list(TRANSFORM files REPLACE ".*/(.*)\\.map" "\\1")
list(APPEND names ${files})
list(REMOVE_DUPLICATES names)

set(items)
foreach(name ${names})
  file(READ ${CMAKE_CURRENT_LIST_DIR}/families/${name}.map text)
  string(APPEND items "{\"${name}\", R\"map(${text})map\"},\n")
endforeach()
file(CONFIGURE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/families/families.inc CONTENT "@items@" @ONLY)
