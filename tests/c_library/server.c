// Makes the calls that a test asks for over a pipe. So a library can run under a sanitizer, or on an emulated CPU.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { STORE, READ, READ_TEXT, FIND, CALL, FORGET };
enum { WORDS = 40, FLOATS = 8, MOST_BLOCKS = 1 << 16 };

// Both ABIs pass floats in registers of their own, and let a function ignore further arguments. So one type calls all.
#define EIGHT(x) x, x, x, x, x, x, x, x
#define EIGHT_OF(x) (x)[0], (x)[1], (x)[2], (x)[3], (x)[4], (x)[5], (x)[6], (x)[7]
#define FORTY(x) EIGHT(x), EIGHT(x), EIGHT(x), EIGHT(x), EIGHT(x)
#define FORTY_OF(x) EIGHT_OF(x), EIGHT_OF(x + 8), EIGHT_OF(x + 16), EIGHT_OF(x + 24), EIGHT_OF(x + 32)
typedef int64_t (*Function)(FORTY(int64_t), EIGHT(double));

static struct {
  char* start;
  size_t bytes;
} blocks[MOST_BLOCKS];
static size_t block_count;

static void receive(void* into, size_t bytes) {
  if (fread(into, 1, bytes, stdin) != bytes) exit(0);
}

static int64_t word(void) {
  int64_t value;
  receive(&value, sizeof value);
  return value;
}

static void reply(int64_t value) { fwrite(&value, sizeof value, 1, stdout); }

// The bytes end at a page that may not be touched, as no sanitizer sees inside a kernel.
static char* store(size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE), room = (bytes + page - 1) / page * page;
  char* start = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED || mprotect(start + room, page, PROT_NONE) != 0 || block_count == MOST_BLOCKS) abort();
  blocks[block_count].start = start;
  blocks[block_count++].bytes = room + page;
  receive(start + room - bytes, bytes);
  return start + room - bytes;
}

int main(void) {
  for (;; fflush(stdout)) {
    const int64_t request = word(), first = word(), second = word();
    if (request == STORE) {
      reply((int64_t)store(first));
    } else if (request == READ) {
      fwrite((void*)first, 1, second, stdout);
    } else if (request == READ_TEXT) {
      reply(strlen((char*)first));
      fputs((char*)first, stdout);
    } else if (request == FIND) {
      void* library = dlopen((char*)first, RTLD_NOW);
      if (!library) fprintf(stderr, "%s\n", dlerror());
      reply(library ? (int64_t)dlsym(library, (char*)second) : 0);
    } else if (request == CALL) {
      int64_t words[WORDS];
      double floats[FLOATS];
      receive(words, sizeof words);
      receive(floats, sizeof floats);
      reply(((Function)first)(FORTY_OF(words), EIGHT_OF(floats)));
    } else {
      while (block_count--) munmap(blocks[block_count].start, blocks[block_count].bytes);
      block_count = 0;
    }
  }
}
