// Stands in for `workspace.cpp`. No sanitizer sees what a kernel touches, so each block ends at a guard page.
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "workspace.h"

namespace ss::workspace {
namespace {

struct Block {
  const void* owner;
  void* mapping;
  size_t bytes;
};

thread_local std::map<const void*, Block> blocks;

}  // namespace

void* allocate(const void* owner, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), used = (bytes + 63) / 64 * 64, room = (used + page - 1) / page * page;
  char* mapping = static_cast<char*>(mmap(nullptr, room + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (mapping == MAP_FAILED || mprotect(mapping + page, room, PROT_READ | PROT_WRITE) != 0) return nullptr;
  char* memory = mapping + page + room - used;
  blocks[memory] = {owner, mapping, room + 2 * page};
  return memory;
}

void release(const void* owner, const void* memory) {
  if (const auto found = blocks.find(memory); found != blocks.end() && found->second.owner == owner) {
    munmap(found->second.mapping, found->second.bytes);
    blocks.erase(found);
  }
}

void release_all(const void* owner) {
  for (const auto& block : std::map(blocks)) release(owner, block.first);
}

}  // namespace ss::workspace
