cmake_minimum_required(VERSION 3.18)
project(kvrelay_kernels LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_cpu NOMINSIZE NB_SUPPRESS_WARNINGS
                    delta_net.cpp experts.cpp matrix.cpp module.cpp ops.cpp pool.cpp)
target_compile_options(_cpu PRIVATE -ffp-contract=off -Wall -Wextra)
# GCC sees a false alarm in std::optional of a nanobind array.
set_source_files_properties(module.cpp PROPERTIES COMPILE_OPTIONS
                            $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_link_libraries(_cpu PRIVATE Threads::Threads)

# Without -ffp-contract=off the compiler would fuse a multiply and an add in one copy of a loop
# but not in another, and a row's bits would depend on which copy its batch happened to take.
function(add_instruction_set name)
  add_library(${name} OBJECT isa/kernels.cpp)
  target_compile_definitions(${name} PRIVATE KVRELAY_ISA=${name})
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -Wall -Wextra ${ARGN})
  target_sources(_cpu PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c -mtune=skylake)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512
             -mprefer-vector-width=512)
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512vnni ${avx512} -mavx512vnni)
endif()

install(TARGETS _cpu LIBRARY DESTINATION kvrelay/kernels/cpu)
