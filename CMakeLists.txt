cmake_minimum_required(VERSION 3.20)
project(vllm_cann_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)

# Each SIMD level gets its own library. In a shared library, the linker could give the AVX2 kernels
# an inline function that was compiled for AVX-512.
function(add_level level)
  string(TOUPPER ${level} macro)
  add_library(${level} MODULE ${sources})
  target_compile_definitions(${level} PRIVATE LEVEL_${macro})
  # No contraction: rounding must not depend on how the compiler unrolled a loop.
  target_compile_options(${level} PRIVATE -Wall -Wextra -Wno-psabi -ffp-contract=off ${ARGN})
  # GCC 12 wrongly finds uninitialised values in its own AVX-512 headers.
  target_compile_options(${level} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  # Precompiling these headers saves half a second for each file.
  target_precompile_headers(${level} PRIVATE <algorithm> <cmath> <stdexcept> <vector> csrc/cpu/simd.h)
  target_link_libraries(${level} PRIVATE Threads::Threads)
  install(TARGETS ${level} DESTINATION vllm_cann/_kernels)
endfunction()

set(EMULATED_LEVELS "" CACHE STRING "Build only these x86 levels, over SIMDe, to test them on any machine")
if(EMULATED_LEVELS)
  foreach(level IN LISTS EMULATED_LEVELS)
    add_level(${level} -DEMULATE_SIMD)
  endforeach()
  return()
endif()

add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_level(avx2 ${avx2})
  add_level(avx512 ${avx512})
  add_level(avx512_vnni ${avx512} -mavx512vnni)
  add_level(avx512_bf16 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_level(neon)
  add_level(neon_dot -march=armv8.2-a+dotprod)
endif()

# The simulator's CANN. torch_npu opens the other libraries by name, and finds their symbols in
# ascendcl, on which they depend.
file(GLOB simulator_sources CONFIGURE_DEPENDS csrc/simulator/*.cpp)
add_library(ascendcl SHARED ${simulator_sources})
target_compile_options(ascendcl PRIVATE -Wall -Wextra -O1)
target_link_libraries(ascendcl PRIVATE ${CMAKE_DL_LIBS})
set(aliases acl_op_compiler acl_tdt_channel atb ge_runner graph hccl nnopbase opapi)
file(TOUCH ${CMAKE_BINARY_DIR}/empty.cpp)
foreach(alias IN LISTS aliases)
  add_library(${alias} SHARED ${CMAKE_BINARY_DIR}/empty.cpp)
  target_link_libraries(${alias} PRIVATE -Wl,--no-as-needed ascendcl)
endforeach()
install(TARGETS ascendcl ${aliases} DESTINATION vllm_cann/_cann)
install(FILES src/vllm_cann_no_cann.pth DESTINATION .)
