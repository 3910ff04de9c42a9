# Provides nlohmann_json::nlohmann_json: from the Python package that pip installs for a build, else the system's.
# The library is only headers, so a cross build takes the host's copy too.

find_program(Python_EXECUTABLE NAMES python3 python)
execute_process(COMMAND "${Python_EXECUTABLE}" -c "import nlohmann_json as json; print(json.__path__[0], end='')"
  OUTPUT_VARIABLE json_package ERROR_QUIET)
if(json_package)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${json_package}/include")
  return()
endif()

find_package(nlohmann_json 3.10 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  message(FATAL_ERROR "The headers of nlohmann/json are missing; run: pip install nlohmann-json")
endif()
