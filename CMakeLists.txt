cmake_minimum_required(VERSION 3.24)
project(statm_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Without contraction the compiler cannot round a loop's body and its tail differently.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# GCC's OpenMP is the one that torch loads on Linux, so the two share their threads. Another would fight torch's.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP REQUIRED)
  link_libraries(OpenMP::OpenMP_CXX)
endif()

pybind11_add_module(_cpu NO_EXTRAS csrc/module.cpp csrc/bind_block.cpp csrc/bind_image.cpp csrc/bind_ragged.cpp
                    csrc/bind_slot.cpp csrc/bind_time_space.cpp)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels/table.cpp)
  target_compile_definitions(${name} PRIVATE STATM_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(_cpu PRIVATE STATM_X86)
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns about its own AVX-512 headers.
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512vl -mfma -mf16c -Wno-uninitialized
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
