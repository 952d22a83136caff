// What a profiler learns from one call: the time and the work of each kernel, and who holds the memory at its peak.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>

namespace ss {

class Tally {
 public:
  // Code that never calls the `announce` service, as older files do not, has all its launches under this number.
  static constexpr int64_t kUnannounced = -1;

  struct Row {
    int64_t calls = 0;
    double seconds = 0, flops = 0, bytes = 0;
  };

  static double now() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  }

  // The launches and the memory that follow belong to this kernel.
  void announce(int64_t kernel, int64_t flops, int64_t bytes) {
    current_ = kernel, announced_ = {1, 0, 1. * flops, 1. * bytes};
  }
  int64_t current() const { return current_; }

  // One kernel may take several launches, as a sort does on a GPU. Its call and its work count with the first.
  void note_launch(double seconds) {
    const Row first = std::exchange(announced_, Row{current_ == kUnannounced});
    Row& row = rows[current_];
    row.calls += first.calls, row.flops += first.flops, row.bytes += first.bytes, row.seconds += seconds;
  }

  void note_taken(void* memory, int64_t bytes) {
    if (!bytes) return;
    owners_[memory] = {current_, bytes};
    held_[current_] += bytes;
    if ((total_ += bytes) > peak_bytes) peak_bytes = total_, held_at_peak = held_;
  }

  void note_freed(void* memory) {
    const auto found = owners_.find(memory);
    if (found == owners_.end()) return;
    const auto [kernel, bytes] = found->second;
    total_ -= bytes;
    if ((held_[kernel] -= bytes) == 0) held_.erase(kernel);
    owners_.erase(found);
  }

  std::map<int64_t, Row> rows;
  int64_t peak_bytes = 0;
  std::map<int64_t, int64_t> held_at_peak;  // The bytes that each kernel had asked for.

 private:
  int64_t current_ = kUnannounced, total_ = 0;
  Row announced_{1};
  std::unordered_map<void*, std::pair<int64_t, int64_t>> owners_;  // Each buffer's kernel, and its bytes.
  std::map<int64_t, int64_t> held_;
};

}  // namespace ss
