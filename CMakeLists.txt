cmake_minimum_required(VERSION 3.20)
project(tangents LANGUAGES CXX)

include(CheckCXXSymbolExists)
find_package(Threads REQUIRED)
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0], end='/include')"
  OUTPUT_VARIABLE XLA_HEADERS COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(module_suffix .so)
if(WIN32)
  set(module_suffix .pyd)
endif()
# Without errno, a square root is one instruction. No result changes.
add_compile_options(-Wall -Wextra -Wshadow -fno-math-errno)

add_subdirectory(native)
