#include "kept.h"

#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace ss::kept {
namespace {

constexpr size_t kCacheLine = 64, kHugePage = size_t{2} << 20;

struct Value {
  Block block;
  size_t bytes;
};

struct Source {
  size_t mapped_bytes = 0;
  std::vector<std::string> keys;
};

struct Store {
  std::mutex mutex;
  std::map<std::string, Value, std::less<>> values;
  std::unordered_map<uintptr_t, Source> sources;
};

// It is never destroyed, as Python may free a frozen tensor after this library's destructors have run.
Store& store = *new Store;
[[maybe_unused]] const int fork_hook =
    pthread_atfork([] { store.mutex.lock(); }, [] { store.mutex.unlock(); }, [] { store.mutex.unlock(); });

std::string_view text_of(Key key) { return {reinterpret_cast<const char*>(key.words), key.count * sizeof(int64_t)}; }

Block copy_of(const void* memory, size_t bytes) {
  void* copy = nullptr;
  if (posix_memalign(&copy, bytes >= kHugePage ? kHugePage : kCacheLine, bytes + 1)) throw std::bad_alloc();
  if (bytes >= kHugePage) madvise(copy, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  if (bytes) std::memcpy(copy, memory, bytes);
  return Block(copy, std::free);
}

}  // namespace

Block find(Key key) {
  const std::lock_guard lock(store.mutex);
  const auto found = store.values.find(text_of(key));
  return found == store.values.end() ? nullptr : found->second.block;
}

Block add(Key key, const void* memory, size_t bytes) {
  const auto addresses = std::vector<uintptr_t>(key.words + 2, key.words + 2 + key.words[1]);
  {
    const std::lock_guard lock(store.mutex);
    for (const uintptr_t address : addresses) {
      const size_t mapped = store.sources[address].mapped_bytes;
      if (mapped) madvise(reinterpret_cast<void*>(address), mapped, MADV_DONTNEED);
    }
  }
  Value value{copy_of(memory, bytes), bytes};
  const std::lock_guard lock(store.mutex);
  for (const uintptr_t address : addresses) store.sources[address].keys.emplace_back(text_of(key));
  return store.values.emplace(text_of(key), std::move(value)).first->second.block;
}

void note_mapped(uintptr_t address, size_t bytes) {
  const std::lock_guard lock(store.mutex);
  store.sources[address].mapped_bytes = bytes;
}

void forget(uintptr_t address) {
  const std::lock_guard lock(store.mutex);
  if (const auto source = store.sources.extract(address)) {
    for (const std::string& key : source.mapped().keys) store.values.erase(key);
  }
}

size_t total_bytes() {
  const std::lock_guard lock(store.mutex);
  size_t total = 0;
  for (const auto& [key, value] : store.values) total += value.bytes;
  return total;
}

}  // namespace ss::kept
