// Runs a kernel's tiles on the OpenMP pool that PyTorch has loaded. A second pool would fight it for the cores.
// Without PyTorch, it uses the system's `libgomp` if there is one.
#pragma once

#include "abi.h"

namespace ss {

// What OpenMP would use by itself.
int default_threads();

// How many of `wanted` threads can be used: one if there is no pool, or after `fork`, when it would hang.
int usable_threads(int wanted);

// Thread `i` gets the memory at `scratch + i * scratch_bytes`. With `backwards`, each starts at its last tile.
void run_tiles(Kernel kernel, const int64_t* arguments, int64_t tiles, int threads, bool backwards, char* scratch,
               int64_t scratch_bytes);

}  // namespace ss
