# Builds `classify`. ShapeScript and Python are needed only here, and not to run it.
cmake_minimum_required(VERSION 3.18)
project(classify LANGUAGES C)

find_program(SSC ssc REQUIRED)
find_program(PYTHON python3 REQUIRED)
set(HERE ${CMAKE_CURRENT_SOURCE_DIR})
set(OUT ${CMAKE_CURRENT_BINARY_DIR})

add_custom_command(
  OUTPUT libclassifier.so classifier.h
  COMMAND ${SSC} ${HERE}/classifier.ss --c-library ${OUT}
  DEPENDS classifier.ss spotter.ss)
add_executable(classify classify.c classifier.h)
set_target_properties(classify PROPERTIES C_STANDARD 99)
target_include_directories(classify PRIVATE ${OUT})
target_link_libraries(classify PRIVATE ${OUT}/libclassifier.so)

add_custom_command(
  OUTPUT weights.safetensors
  COMMAND ${PYTHON} ${HERE}/export.py ${OUT}
  DEPENDS export.py train.py drawing.py classifier.ss spotter.ss)
add_custom_target(weights ALL DEPENDS weights.safetensors)

enable_testing()
foreach(shape square disk plus cross)
  add_test(NAME ${shape} COMMAND classify weights.safetensors ${shape}.pgm)
  set_tests_properties(${shape} PROPERTIES PASS_REGULAR_EXPRESSION ": ${shape} ")
endforeach()
