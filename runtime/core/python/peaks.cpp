#include "peaks.h"

#include <cstring>

#include "../cpus.h"
#include "../threads.h"

namespace ss {
namespace {

constexpr int kChains = 12;  // These are enough to hide the latency of each multiply-add.
constexpr int64_t kSteps = 1 << 16, kTilesPerThread = 16, kReadTileBytes = 1 << 20;
volatile float peak_factor = 0.5f;

// `arguments` is null to multiply and add. Otherwise it has the address to read.
template <int Lanes>
__attribute__((always_inline)) inline void peak_tiles(const int64_t* arguments, int64_t first, int64_t end) {
  typedef float Vector __attribute__((vector_size(4 * Lanes)));
  Vector chains[kChains], by = Vector{} + static_cast<float>(peak_factor);
  for (int i = 0; i < kChains; i++) chains[i] = by + static_cast<float>(i);
  if (arguments) {
    const char* memory = reinterpret_cast<const char*>(arguments[0]);
    for (int64_t at = first * kReadTileBytes; at < end * kReadTileBytes; at += 4 * sizeof(Vector)) {
      for (int i = 0; i < 4; i++) {
        Vector read;
        std::memcpy(&read, memory + at + i * sizeof read, sizeof read);
        chains[i] += read;
      }
    }
  } else {
    for (int64_t step = first * kSteps; step < end * kSteps; step++) {
#pragma GCC unroll 12
      for (int i = 0; i < kChains; i++) chains[i] = chains[i] * by + by;
    }
  }
  for (int i = 1; i < kChains; i++) chains[0] += chains[i];
  [[maybe_unused]] volatile Vector kept = chains[0];
}

void peak_of_4(const int64_t* arguments, int64_t first, int64_t end, void*) { peak_tiles<4>(arguments, first, end); }
#if defined(__x86_64__)
__attribute__((target("avx2,fma"))) void peak_of_8(const int64_t* arguments, int64_t first, int64_t end, void*) {
  peak_tiles<8>(arguments, first, end);
}
__attribute__((target("avx512f,fma"))) void peak_of_16(const int64_t* arguments, int64_t first, int64_t end, void*) {
  peak_tiles<16>(arguments, first, end);
}
#endif

// The kernel with the widest vectors that this CPU has, and their lanes.
std::pair<Kernel, int> widest_peak_kernel() {
#if defined(__x86_64__)
  const std::string cpu = supported_cpus()[0];
  if (cpu == "x86-64-v4") return {peak_of_16, 16};
  if (cpu == "x86-64-v3") return {peak_of_8, 8};
#endif
  return {peak_of_4, 4};
}

}  // namespace

double multiply_and_add(int threads) {
  const auto [kernel, lanes] = widest_peak_kernel();
  threads = usable_threads(threads ? threads : default_threads());
  run_tiles(kernel, nullptr, threads * kTilesPerThread, threads, false, nullptr, 0);
  return 2.0 * threads * kTilesPerThread * kSteps * kChains * lanes;
}

void read_through(uintptr_t address, int64_t bytes, int threads) {
  const int64_t arguments[] = {static_cast<int64_t>(address)};
  threads = usable_threads(threads ? threads : default_threads());
  run_tiles(widest_peak_kernel().first, arguments, bytes / kReadTileBytes, threads, false, nullptr, 0);
}

}  // namespace ss
