#include "workspace.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

namespace ss::workspace {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kMostKept = size_t{128} << 20;

struct Block {
  void* memory;
  size_t bytes;
  const void* owner;  // null while it is free; calls nest when an extern calls back
};

struct Pool {
  std::vector<Block> blocks;

  ~Pool() {
    for (const Block& block : blocks) std::free(block.memory);
  }

  // Frees the oldest unused blocks until those left hold at most `limit` bytes.
  void trim(size_t limit) {
    size_t kept = 0;
    for (size_t i = blocks.size(); i-- > 0;) {
      if (blocks[i].owner) continue;
      if (kept + blocks[i].bytes <= limit) {
        kept += blocks[i].bytes;
      } else {
        std::free(blocks[i].memory);
        blocks.erase(blocks.begin() + i);
      }
    }
  }
};

thread_local Pool pool;

// Sizes go up in steps of an eighth, so a buffer that grows with a loop is not allocated anew each time.
size_t rounded(size_t bytes) {
  size_t step = kAlignment;
  while (step * 16 <= bytes) step *= 2;
  return std::max((bytes + step - 1) / step * step, kAlignment);
}

}  // namespace

void* allocate(const void* owner, size_t bytes) {
  bytes = rounded(bytes);
  Block* best = nullptr;
  for (Block& block : pool.blocks) {
    const bool fits = !block.owner && block.bytes >= bytes && block.bytes / 2 <= bytes;
    if (fits && (!best || block.bytes < best->bytes)) best = &block;
  }
  if (best) {
    best->owner = owner;
    return best->memory;
  }
  pool.trim(kMostKept);
  const bool is_large = bytes >= 16 * kHugePage;  // and so a multiple of a huge page
  void* memory = std::aligned_alloc(is_large ? kHugePage : kAlignment, bytes);
  if (!memory) return nullptr;
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);  // Otherwise page faults can cost more than the kernel.
  pool.blocks.push_back({memory, bytes, owner});
  return memory;
}

void release(const void* owner, const void* memory) {
  for (Block& block : pool.blocks) {
    if (block.memory == memory && block.owner == owner) block.owner = nullptr;
  }
}

void release_all(const void* owner) {
  for (Block& block : pool.blocks) {
    if (block.owner == owner) block.owner = nullptr;
  }
  pool.trim(kMostKept);
}

}  // namespace ss::workspace
