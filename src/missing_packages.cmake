# stop_for_missing(NAME...) ends the configuration with the command that installs what it needs.

# Reads a column of scripts/packages.txt, for the stages that match a regular expression.
function(list_packages result stages column)
  file(STRINGS ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../scripts/packages.txt rows REGEX "^(${stages}) ")
  list(TRANSFORM rows REPLACE "^[a-z]+ +([^ ]+) +([^ ]+)$" "\\${column}")
  list(REMOVE_ITEM rows -)
  list(JOIN rows " " packages)
  set(${result} ${packages} PARENT_SCOPE)
endfunction()

function(stop_for_missing)
  list(JOIN ARGN ", " missing)
  set(stages library)
  if(SHARDKEEP_PYTHON)
    set(stages library|wheel)
  endif()
  list_packages(apt ${stages} 1)
  list_packages(conda library 2)
  # CMake does not wrap a line that starts with a space.
  message(FATAL_ERROR " Shardkeep cannot be built without: ${missing}.\n"
          " On Debian or Ubuntu, this command installs all that it needs:\n"
          "   sudo apt install ${apt}\n"
          " In a conda environment, this one does:\n"
          "   conda install -c conda-forge ${conda}\n")
endfunction()
