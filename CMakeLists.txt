cmake_minimum_required(VERSION 3.18)
project(shapescript LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Tensors come in through DLPack, so nothing here links against PyTorch.
nanobind_add_module(_core NOMINSIZE
  runtime/core/arguments.cpp
  runtime/core/call.cpp
  runtime/core/driver.cpp
  runtime/core/dry_tensors.cpp
  runtime/core/gpu.cpp
  runtime/core/library.cpp
  runtime/core/module.cpp
  runtime/core/numpy_tensors.cpp
  runtime/core/threads.cpp
  runtime/core/torch_tensors.cpp
  runtime/core/workspace.cpp)
target_compile_options(_core PRIVATE -Wall -Wextra)
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})

install(TARGETS _core LIBRARY DESTINATION shapescript/runtime)
