cmake_minimum_required(VERSION 3.16)
project(boat CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "$<1:${CMAKE_BINARY_DIR}>")  # with no Debug or Release folder on Windows

add_executable(simulator simulator.cpp)

find_path(RUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session)
find_library(RUNTIME_LIBRARY onnxruntime)
if(RUNTIME_HEADERS AND RUNTIME_LIBRARY)
  add_executable(play play.cpp)
  target_include_directories(play PRIVATE ${RUNTIME_HEADERS})
  target_link_libraries(play PRIVATE ${RUNTIME_LIBRARY})
  get_filename_component(RUNTIME_FOLDER ${RUNTIME_LIBRARY} DIRECTORY)
  target_link_directories(play PRIVATE ${RUNTIME_FOLDER})  # conda-forge's has a newer C++ library beside it
else()
  message(WARNING "To build play too, give the folder of ONNX Runtime with -DCMAKE_PREFIX_PATH=FOLDER.")
endif()
