set(headers)
foreach(schema header manifest index footer chunk_page value)
  add_custom_command(
    OUTPUT ${schema}_generated.h
    COMMAND ${FLATC} --cpp --scoped-enums ${CMAKE_CURRENT_SOURCE_DIR}/${schema}.fbs
    DEPENDS ${schema}.fbs)
  list(APPEND headers ${schema}_generated.h)
endforeach()
add_custom_target(shardkeep_schemas DEPENDS ${headers})
