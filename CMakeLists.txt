cmake_minimum_required(VERSION 3.18)
project(shapescript LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Tensors come in through DLPack, so nothing here links against PyTorch.
nanobind_add_module(_core NOMINSIZE
  runtime/core/call.cpp
  runtime/core/driver.cpp
  runtime/core/gpu.cpp
  runtime/core/kept.cpp
  runtime/core/signature.cpp
  runtime/core/threads.cpp
  runtime/core/workspace.cpp
  runtime/core/python/dry_tensors.cpp
  runtime/core/python/library.cpp
  runtime/core/python/module.cpp
  runtime/core/python/numpy_tensors.cpp
  runtime/core/python/peaks.cpp
  runtime/core/python/python_call.cpp
  runtime/core/python/torch_tensors.cpp)
target_compile_options(_core PRIVATE -Wall -Wextra)
set_source_files_properties(runtime/core/python/peaks.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _core LIBRARY DESTINATION shapescript/runtime)
