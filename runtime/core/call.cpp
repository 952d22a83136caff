#include "call.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "threads.h"
#include "workspace.h"

namespace ss {
namespace {

constexpr uint64_t kWorthThreads = 200'000;  // In multiply-adds. Waking the pool takes about a microsecond.
constexpr int64_t kCacheLine = 64;
// A kernel with scratch memory runs about as many programs as are resident at once, and fewer if they need much.
constexpr int64_t kProgramsPerWorker = 8, kMostDeviceScratch = int64_t{256} << 20;
// Asking an allocator for memory takes as long as a launch, so a call keeps small intermediates for a loop's next step.
constexpr int64_t kLargestReused = 1 << 20;
constexpr size_t kMostReused = 32;

}  // namespace

template <typename Result, typename... Arguments, Result (Call::*Method)(Arguments...)>
struct Call::Service<Method> {
  static Result call(Call* self, Arguments... arguments) {
    try {
      return (self->*Method)(arguments...);
    } catch (const std::exception&) {  // The unwinding that ends a thread is no `std::exception`, and must go on.
      self->error_ = std::current_exception();
    }
    std::longjmp(self->failed_, 1);
  }
};

Call::Call(Match& match, const Placement& placement)
    : launcher_(placement.launcher),
      match_(match),
      stream_(placement.stream),
      workers_(launcher_ ? launcher_->workers() : usable_threads(placement.threads)),
      uses_workspace_(placement.uses_workspace) {
  if (launcher_) launcher_->enter();
}

Call::~Call() {
  if (has_allocated_) workspace::release_all(this);
  if (launcher_) launcher_->leave();
}

void Call::run(Host host, bool value_checks, const std::vector<Tuning>& tunings) {
  static constexpr Services services = {Service<&Call::allocate>::call, Service<&Call::release>::call,
                                        Service<&Call::result>::call,   Service<&Call::give>::call,
                                        Service<&Call::launch>::call,   Service<&Call::read>::call,
                                        Service<&Call::fail>::call,     Service<&Call::call_extern>::call,
                                        Service<&Call::receive>::call,  Service<&Call::offers>::call,
                                        Service<&Call::exchange>::call, Service<&Call::choose>::call,
                                        Service<&Call::poll>::call,     nullptr,
                                        Service<&Call::recall>::call,   Service<&Call::keep>::call};
  static constexpr Services when_profiled = [] {
    Services all = services;
    all.announce = Service<&Call::announce>::call;
    return all;
  }();
  int64_t* settings = match_.settings();
  settings[kValueChecks] = value_checks;
  settings[kWorkers] = workers_;
  if (const auto* picks = nearest_picks(tunings, settings + kFirstGeneric)) picks_ = *picks;
  if (setjmp(failed_)) std::rethrow_exception(error_);
  host(this, tally_ ? &when_profiled : &services, settings, match_.slots());
  if (launcher_) launcher_->settle();
}

void* Call::allocate(const int64_t* factors, int64_t count) {
  int64_t bytes = std::find(factors, factors + count, 0) == factors + count;
  for (int64_t i = 0; i < count; i++) {
    if (factors[i] < 0 || __builtin_mul_overflow(bytes, factors[i], &bytes)) throw std::bad_alloc();
  }
  void* memory = take_intermediate(bytes);
  if (tally_) tally_->note_taken(memory, bytes);
  return memory;
}

void* Call::take_intermediate(int64_t bytes) {
  if (uses_workspace_) {
    has_allocated_ = true;
    void* memory = workspace::allocate(this, bytes);
    if (!memory) throw std::bad_alloc();
    return memory;
  }
  for (Intermediate& old : taken_) {
    if (old.is_free && old.bytes == bytes) return old.is_free = false, old.memory;
  }
  return taken_.emplace_back(Intermediate{take_memory(bytes), bytes, false}).memory;
}

void Call::release(void* memory) {
  if (tally_) tally_->note_freed(memory);
  if (uses_workspace_) return workspace::release(this, memory);
  const auto found = std::find_if(taken_.begin(), taken_.end(),
                                  [&](const Intermediate& x) { return x.memory == memory && !x.is_free; });
  if (found == taken_.end()) return;
  found->is_free = true;
  if (found->bytes > kLargestReused || taken_.size() > kMostReused) {
    taken_.erase(found);
    return_memory(memory);
  }
}

void* Call::result(int64_t index, int64_t dtype, const int64_t* shape, int64_t rank) {
  void* memory = make_whole_result(index, static_cast<DType>(dtype), shape, rank);
  if (tally_) {
    uint64_t bytes = kDTypes[dtype].bits / 8;
    for (int64_t i = 0; i < rank; i++) bytes *= shape[i];
    tally_->note_taken(memory, bytes);
  }
  return memory;
}

// Compiled code sees the axes under `...` as one. A result gets them back here.
void* Call::make_whole_result(int64_t index, DType dtype, const int64_t* shape, int64_t rank) {
  const std::vector<int>& block_axes = match_.signature().result_block_axes;
  if (const int axis = static_cast<size_t>(index) < block_axes.size() ? block_axes[index] : -1; axis >= 0) {
    SmallVector<int64_t> whole;
    whole.append(shape, axis);
    if (match_.append_block(whole)) {
      whole.append(shape + axis + 1, rank - axis - 1);
      return make_result(index, dtype, whole.begin(), whole.size());
    }
  }
  return make_result(index, dtype, shape, rank);
}

void Call::launch(int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles, int64_t scratch_bytes,
                  int64_t work) {
  if (tiles <= 0) return;
  if (tally_) before_launch();
  if (!launcher_) expect_work(work);
  const double start = tally_ ? Tally::now() : 0;
  if (launcher_) {
    launch_on_device(kernel, arguments, count, tiles, scratch_bytes);
  } else {
    launch_on_cpu(kernel, arguments, tiles, scratch_bytes, work);
  }
  if (tally_) {
    tally_->note_launch(Tally::now() - start);
    after_launch();
  }
}

void Call::launch_on_cpu(int64_t kernel, const int64_t* arguments, int64_t tiles, int64_t scratch_bytes, int64_t work) {
  const int threads = tiles > 1 && static_cast<uint64_t>(work) >= kWorthThreads ? workers_ : 1;
  const int64_t share[] = {scratch_bytes / kCacheLine + 2, kCacheLine, threads};
  char* scratch = scratch_bytes ? static_cast<char*>(allocate(share, 3)) : nullptr;
  // Each long kernel starts where the last one ended, on data that is still in cache.
  backwards_ ^= threads > 1 && tiles > 64;
  run_tiles(reinterpret_cast<Kernel>(kernel), arguments, tiles, threads, backwards_ && tiles > 64, scratch,
            scratch ? share[0] * kCacheLine : 0);
  if (scratch) release(scratch);
}

void Call::launch_on_device(int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles,
                            int64_t scratch_bytes) {
  int64_t programs = std::min<int64_t>(tiles, INT32_MAX);
  void* scratch = nullptr;
  if (scratch_bytes) {
    scratch_bytes = (scratch_bytes + kCacheLine - 1) / kCacheLine * kCacheLine;
    programs =
        std::min(programs, std::clamp<int64_t>(kMostDeviceScratch / scratch_bytes, 1, workers_ * kProgramsPerWorker));
    const int64_t share[] = {scratch_bytes, programs};
    scratch = allocate(share, 2);
  }
  std::vector<int64_t> values(arguments, arguments + count);
  values.insert(values.end(), {reinterpret_cast<int64_t>(scratch), scratch_bytes, tiles});
  launcher_->launch(kernel, std::move(values), programs, stream_);
  if (scratch) release(scratch);
}

int64_t Call::offers(int64_t kernel) {
  return (!launcher_->is_tf32(kernel) || allows_tf32()) && launcher_->offers(kernel);
}

void* Call::exchange() {
  if (!exchange_) exchange_ = launcher_->exchange(stream_);
  if (!exchange_) {
    const int64_t bytes = kCounterBytes + kExchangeBytes;
    exchange_ = allocate(&bytes, 1);
    launcher_->clear(exchange_, kCounterBytes, stream_);
  }
  return exchange_;
}

int64_t Call::choose(int64_t choice) { return static_cast<size_t>(choice) < picks_.size() ? picks_[choice] : 0; }

int64_t Call::read(const void* address, int64_t bytes) {
  int64_t bits = 0;
  if (launcher_) {
    launcher_->read(&bits, address, bytes, stream_);
  } else {
    std::memcpy(&bits, address, bytes);
  }
  return bits;
}

void Call::fail(int64_t site, const int64_t* values, int64_t count) {
  if (launcher_) launcher_->settle();  // A check that failed earlier, in a kernel, comes first.
  raise(site, values, count);
  throw std::runtime_error("a failed check raised no error");
}

void Call::call_extern(int64_t, const int64_t*, int64_t) { throw std::runtime_error("an `extern` needs Python"); }

}  // namespace ss
