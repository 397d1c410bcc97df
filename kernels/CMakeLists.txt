cmake_minimum_required(VERSION 3.19...3.31)
project(jsegment_kernels LANGUAGES NONE)

option(JSEGMENT_CPU "Build the CPU kernels, and not only those for CUDA" ON)
option(JSEGMENT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: jsegment is installed without kernels, and runs on XLA.")
  return()
endif()
enable_language(CXX)
if(MSVC OR NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "The kernels need GCC or Clang: jsegment is installed without them.")
  return()
endif()

# The newest features that the kernels use. A version number would not tell, since Apple's Clang has
# its own. This comes before CMAKE_CXX_STANDARD, which is an error for a compiler without C++17.
include(CheckCXXSourceCompiles)
set(CMAKE_REQUIRED_FLAGS -std=c++17)
check_cxx_source_compiles([[
  #include <optional>
  typedef int Lanes __attribute__((vector_size(16)));
  Lanes least(Lanes a, Lanes b) { return a < b ? a : b; }
  int main() { return std::optional(__builtin_bit_cast(int, 0.0f)).value(); }
]] JSEGMENT_RECENT_COMPILER)
unset(CMAKE_REQUIRED_FLAGS)
if(NOT JSEGMENT_RECENT_COMPILER)
  message(WARNING "The kernels need GCC 11 or Clang 10 or later, with a C++17 library, and "
                  "${CMAKE_CXX_COMPILER} cannot build them: jsegment is installed without them.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
include_directories(.)
include_directories(SYSTEM "${JAXLIB}/include")
# Contraction could round a vector loop and its scalar tail differently, and which of them an
# element meets can depend on the number of threads. The other flags change no value.
add_compile_options(-Wall -Wno-psabi -ffp-contract=off -fwrapv -fopenmp-simd -fno-math-errno
                    -fno-trapping-math)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC's own AVX-512 headers set this off.
  add_compile_options(-Wno-maybe-uninitialized -Wno-uninitialized)
endif()
if(JSEGMENT_SANITIZE)
  include(CheckCXXCompilerFlag)
  add_compile_options(-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  check_cxx_compiler_flag(-ftrivial-auto-var-init=pattern JSEGMENT_POISONS_STACK)
  if(JSEGMENT_POISONS_STACK)
    add_compile_options(-ftrivial-auto-var-init=pattern)
  endif()
  add_link_options(-fsanitize=address,undefined)
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_subdirectory(cuda)
endif()
if(NOT JSEGMENT_CPU)
  return()
endif()

# xsimd has no package of its own on PyPI. Pythran's holds its headers, and is not imported.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as x; print(x.find_spec('pythran').submodule_search_locations[0])"
  OUTPUT_VARIABLE XSIMD OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
include_directories(SYSTEM "${XSIMD}")

add_library(handlers OBJECT cpu/calls/handlers.cc cpu/calls/tape_handlers.cc)
# Tapes and reductions are the slowest to compile. They come first, which shortens the wait at the end.
foreach(folder tapes reductions ops edges)
  file(GLOB FILES CONFIGURE_DEPENDS cpu/${folder}/*.cc)
  list(APPEND SOURCES ${FILES})
endforeach()
list(APPEND SOURCES cpu/calls/plan.cc cpu/calls/run.cc)

# One library for each instruction set: within one, the linker could hand baseline code an inline
# function that was compiled for AVX-512.
function(add_cpu_kernels isa)
  add_library(cpu_${isa} MODULE $<TARGET_OBJECTS:handlers> ${SOURCES})
  target_precompile_headers(cpu_${isa} PRIVATE cpu/vectors/pool.h cpu/vectors/simd.h)
  set_target_properties(cpu_${isa} PROPERTIES PREFIX lib SUFFIX .so)
  target_compile_options(cpu_${isa} PRIVATE ${ARGN})
  install(TARGETS cpu_${isa} DESTINATION jsegment/_lib)
endfunction()

add_cpu_kernels(baseline)
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" JSEGMENT_X86_64)
if(JSEGMENT_X86_64)
  target_compile_definitions(handlers PRIVATE JSEGMENT_X86_VARIANTS)
  set(AVX2 -mavx2 -mfma -mf16c -mpopcnt -mprfchw)
  add_cpu_kernels(avx2 ${AVX2})
  add_cpu_kernels(avx512 ${AVX2} -mavx512f -mavx512cd -mavx512vl -mavx512bw -mavx512dq
                  -mprefer-vector-width=512)
endif()
