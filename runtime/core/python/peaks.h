// Work that runs as fast as a CPU can, on the threads that kernels use. A profile times it to learn the peaks.
#pragma once

#include <cstdint>

namespace ss {

// With 0 threads, each of these takes as many as OpenMP would.

// Gives the number of operations on floats that it has done.
double multiply_and_add(int threads);
// Reads `bytes` of memory once, in whole MiB.
void read_through(uintptr_t address, int64_t bytes, int threads);

}  // namespace ss
