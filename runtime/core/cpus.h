// Which variants of compiled code this machine can run.
#pragma once

#include <string>
#include <vector>

namespace ss {

// The best comes first.
inline std::vector<std::string> supported_cpus() {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  std::vector<std::string> names;
  const bool v3 = HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2");
  if (v3 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512cd") && HAS("avx512dq") && HAS("avx512vl")) {
    names.push_back("x86-64-v4");
  }
  if (v3) names.push_back("x86-64-v3");
  names.push_back("x86-64");
  return names;
#else
  return {"aarch64"};
#endif
}

}  // namespace ss
