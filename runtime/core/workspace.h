// Memory for a call's intermediates. Each thread keeps freed blocks, so steady use allocates nothing.
#pragma once

#include <cstddef>

namespace ss::workspace {

// Null if there is no memory. Blocks are aligned to a cache line.
void* allocate(const void* owner, size_t bytes);
void release(const void* owner, const void* memory);
void release_all(const void* owner);

}  // namespace ss::workspace
