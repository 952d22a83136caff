// What compiled code has computed from frozen tensors alone, kept until one of those tensors is freed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace ss::kept {

using Block = std::shared_ptr<void>;

// It names a value: a digest of its computation, a count of frozen tensors, their addresses, and then sizes.
struct Key {
  const int64_t* words;
  int64_t count;
};

// Null if nothing is kept under this key.
Block find(Key key);
// Keeps a copy of `memory`, unless another thread has been quicker. Throws `std::bad_alloc` if there is no room.
Block add(Key key, const void* memory, size_t bytes);
// Says that a frozen tensor is an unchanged mapping of a file. It then leaves memory once something is made from it.
void note_mapped(uintptr_t address, size_t bytes);
// Drops everything that was made from the tensor at this address.
void forget(uintptr_t address);
size_t total_bytes();

}  // namespace ss::kept
