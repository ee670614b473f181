cmake_minimum_required(VERSION 3.24)
project(geoattack LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(GEOATTACK_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to build; only baseline applies off x86-64")
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(GEOATTACK_ISAS baseline)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
# GNU OpenMP is torch's own runtime on Linux, so both share one pool. A second runtime would fight it for the cores.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
endif()

set(FLAGS_baseline -DVECTOR_BYTES=16)
set(FLAGS_avx2 -DVECTOR_BYTES=32 -mavx2 -mfma)
set(FLAGS_avx512 -DVECTOR_BYTES=64 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mprefer-vector-width=512)

set_source_files_properties(csrc/spd.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)  # see eigensolver.h

# One generated C++ file for each module of row-wise formulas. The printer leaves an unchanged file alone.
file(GLOB ROW_PYTHON CONFIGURE_DEPENDS geoattack/kernels/rows/*.py)
file(GLOB ROW_FORMULAS CONFIGURE_DEPENDS geoattack/kernels/rows/formulas/[a-z]*.py)
foreach(formulas IN LISTS ROW_FORMULAS)
  cmake_path(GET formulas STEM name)
  set(source ${CMAKE_BINARY_DIR}/rows_${name}.cpp)
  add_custom_command(
    OUTPUT ${source}
    COMMAND Python::Interpreter -B -m geoattack.kernels.rows.print_cpp geoattack.kernels.rows.formulas.${name} ${source}
    DEPENDS ${ROW_PYTHON} ${ROW_FORMULAS}
    WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
    VERBATIM)
  list(APPEND ROW_SOURCES ${source})
endforeach()

# A module for each instruction set: in one library, the linker could hand AVX-512 inline code to the baseline.
foreach(isa IN LISTS GEOATTACK_ISAS)
  pybind11_add_module(_${isa} csrc/module.cpp csrc/loop.cpp csrc/spd.cpp csrc/rows.cpp ${ROW_SOURCES})
  target_include_directories(_${isa} PRIVATE csrc)
  target_compile_definitions(_${isa} PRIVATE MODULE_NAME=_${isa})
  target_compile_options(_${isa} PRIVATE ${FLAGS_${isa}} -fno-math-errno -fno-trapping-math -ffp-contract=fast
                                         -fopenmp-simd -Wall -Wno-psabi)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_${isa} PRIVATE OpenMP::OpenMP_CXX)
  endif()
endforeach()
