// What tuning has found for one entry, and which of it serves a call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace ss {

// The generic sizes that were tuned for, and the candidate that each choice took.
using Tuning = std::pair<std::vector<int64_t>, std::vector<int64_t>>;

// The picks whose sizes are nearest to a call's, if each is within a factor of 1.5.
inline const std::vector<int64_t>* nearest_picks(const std::vector<Tuning>& tunings, const int64_t* generics) {
  const std::vector<int64_t>* best = nullptr;
  double least = 1.5;
  for (const auto& [sizes, picks] : tunings) {
    double ratio = 1;
    for (size_t i = 0; i < sizes.size(); i++) {
      const double a = std::max<int64_t>(sizes[i], 1), b = std::max<int64_t>(generics[i], 1);
      ratio = std::max({ratio, a / b, b / a});
    }
    if (ratio <= least) least = ratio, best = &picks;
  }
  return best;
}

}  // namespace ss
