#include "threads.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <string>

namespace ss {
namespace {

constexpr int kMostThreads = 256;
constexpr unsigned kForkedWithoutExec = 0x40;  // Linux's PF_FORKNOEXEC

// Empty if it cannot be read.
std::string contents(const std::string& path) {
  std::string text;
  if (FILE* file = std::fopen(path.c_str(), "re")) {
    char block[4096];
    while (const size_t count = std::fread(block, 1, sizeof block, file)) text.append(block, count);
    std::fclose(file);
  }
  return text;
}

// Whether a `fork` before this library was loaded may have left OpenMP with a pool whose threads are gone.
bool may_have_inherited_pool() {
  const std::string status = contents("/proc/self/stat");
  const size_t name_end = status.rfind(')');
  unsigned flags = 0;
  if (name_end != std::string::npos) std::sscanf(&status[name_end], ") %*c %*d %*d %*d %*d %*d %u", &flags);
  if (!(flags & kForkedWithoutExec) || contents("/proc/self/maps").find("libgomp") == std::string::npos) return false;
  // A server's workers keep their threads if its first process has no OpenMP. An equal `auxv` shows that the parent is
  // still the program that forked, and not one that has adopted this process.
  const std::string parent = "/proc/" + std::to_string(getppid()), maps = contents(parent + "/maps");
  return maps.empty() || maps.find("libgomp") != std::string::npos ||
         contents(parent + "/auxv") != contents("/proc/self/auxv");
}

bool has_forked = may_have_inherited_pool();
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { has_forked = true; });

struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number)() = nullptr;
  int (*most_threads)() = nullptr;

  OpenMp() {
    void* library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!library && !dlsym(RTLD_DEFAULT, "GOMP_parallel")) library = dlopen("libgomp.so.1", RTLD_LAZY);
    if (!library) library = RTLD_DEFAULT;
    most_threads = reinterpret_cast<decltype(most_threads)>(dlsym(library, "omp_get_max_threads"));
    parallel = reinterpret_cast<decltype(parallel)>(dlsym(library, "GOMP_parallel"));
    thread_number = reinterpret_cast<decltype(thread_number)>(dlsym(library, "omp_get_thread_num"));
  }
};

const OpenMp& open_mp() {
  static const OpenMp instance;
  return instance;
}

struct alignas(64) Share {
  std::atomic<int64_t> next;
  int64_t begin, end;
};

struct Job {
  Kernel kernel;
  const int64_t* arguments;
  char* scratch;
  int64_t scratch_bytes, chunk;
  int threads;
  bool backwards;
  Share* shares;
};

// A thread does its own share first, so that repeated calls find their data in its cache. Then it helps the others.
void work(void* erased) {
  const Job& job = *static_cast<Job*>(erased);
  const int self = open_mp().thread_number();
  for (int i = 0; i < job.threads; i++) {
    Share& share = job.shares[(self + i) % job.threads];
    for (int64_t first; (first = share.next.fetch_add(job.chunk, std::memory_order_relaxed)) < share.end;) {
      const int64_t count = std::min(job.chunk, share.end - first);
      const int64_t start = job.backwards ? share.begin + share.end - first - count : first;
      job.kernel(job.arguments, start, start + count, job.scratch + self * job.scratch_bytes);
    }
  }
}

}  // namespace

int default_threads() { return open_mp().most_threads ? open_mp().most_threads() : 1; }

int usable_threads(int wanted) {
  return has_forked || !open_mp().parallel || !open_mp().thread_number ? 1 : std::clamp(wanted, 1, kMostThreads);
}

void run_tiles(Kernel kernel, const int64_t* arguments, int64_t tiles, int threads, bool backwards, char* scratch,
               int64_t scratch_bytes) {
  if (threads == 1) return kernel(arguments, 0, tiles, scratch);
  Share shares[kMostThreads];
  for (int i = 0; i < threads; i++) {
    shares[i].begin = tiles * i / threads;
    shares[i].next.store(shares[i].begin, std::memory_order_relaxed);
    shares[i].end = tiles * (i + 1) / threads;
  }
  Job job{kernel,  arguments, scratch, scratch_bytes, std::max<int64_t>(tiles / (threads * 32), 1),
          threads, backwards, shares};
  open_mp().parallel(work, &job, threads, 0);
}

}  // namespace ss
