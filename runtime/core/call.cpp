#include "call.h"

#include <algorithm>
#include <cstring>
#include <ctime>
#include <utility>

#include "threads.h"
#include "workspace.h"

namespace ss {
namespace {

// In multiply-adds. Waking the pool takes about a microsecond, and getting the GIL back can take far longer.
constexpr uint64_t kWorthThreads = 200'000;
constexpr uint64_t kWorthReleasingGil = 4'000'000;
constexpr int64_t kMillisecondsBetweenPolls = 100;  // Each takes the GIL back.
constexpr int64_t kCacheLine = 64;
// A kernel with scratch memory runs about as many programs as are resident at once, and fewer if they need much.
constexpr int64_t kProgramsPerWorker = 8, kMostDeviceScratch = int64_t{256} << 20;
// Asking PyTorch for memory takes as long as a launch, so a call keeps small intermediates for the next step of a loop.
constexpr int64_t kLargestReused = 1 << 20;
constexpr size_t kMostReused = 32;

}  // namespace

template <typename Result, typename... Arguments, Result (Call::*Method)(Arguments...)>
struct Call::Service<Method> {
  static Result call(Call* self, Arguments... arguments) {
    try {
      return (self->*Method)(arguments...);
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::bad_alloc&) {
      self->hold_gil();
      PyErr_SetString(PyExc_MemoryError, "there is not enough memory for an intermediate tensor");
    } catch (const std::exception& error) {
      self->hold_gil();
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    std::longjmp(self->failed_, 1);
  }
};

Call::Call(const Environment& environment, int workers, const std::vector<int64_t>* picks)
    : environment_(environment),
      launcher_(environment.launcher),
      workers_(workers),
      picks_(picks ? *picks : std::vector<int64_t>()),
      stream_(launcher_ ? launcher_->enter() : nullptr) {}

Call::~Call() {
  workspace::release_all(this);
  if (launcher_) launcher_->leave();
}

std::vector<nb::object> Call::run(Host host, const int64_t* settings, const int64_t* leaves) {
  static constexpr Services services = {
      Service<&Call::allocate>::call, Service<&Call::release>::call,     Service<&Call::result>::call,
      Service<&Call::give>::call,     Service<&Call::launch>::call,      Service<&Call::read>::call,
      Service<&Call::fail>::call,     Service<&Call::call_extern>::call, Service<&Call::receive>::call,
      Service<&Call::offers>::call,   Service<&Call::exchange>::call,    Service<&Call::choose>::call,
      Service<&Call::poll>::call};
  if (setjmp(failed_)) throw nb::python_error();
  host(this, &services, settings, leaves);
  hold_gil();
  if (launcher_) launcher_->settle();
  return std::move(results_);
}

void Call::hold_gil() {
  if (released_) PyEval_RestoreThread(released_);
  released_ = nullptr;
  work_with_gil_ = 0;
}

void* Call::allocate(const int64_t* factors, int64_t count) {
  int64_t bytes = std::find(factors, factors + count, 0) == factors + count;
  for (int64_t i = 0; i < count; i++) {
    if (factors[i] < 0 || __builtin_mul_overflow(bytes, factors[i], &bytes)) throw std::bad_alloc();
  }
  void* memory;
  if (launcher_) {
    for (Intermediate& old : on_device_) {
      if (old.is_free && old.bytes == bytes) return old.is_free = false, old.memory;
    }
    nb::object tensor = environment_.tensors->empty(kU8, &bytes, 1, &memory);
    on_device_.push_back({memory, bytes, false, std::move(tensor)});
    return memory;
  }
  memory = workspace::allocate(this, bytes);
  if (!memory) throw std::bad_alloc();
  return memory;
}

// Kernels may still be using device memory, but PyTorch gives it only to later work on the same stream.
void Call::release(void* memory) {
  if (!launcher_) return workspace::release(this, memory);
  const auto found = std::find_if(on_device_.begin(), on_device_.end(),
                                  [&](const Intermediate& x) { return x.memory == memory && !x.is_free; });
  if (found == on_device_.end()) return;
  found->is_free = true;
  if (found->bytes > kLargestReused || on_device_.size() > kMostReused) on_device_.erase(found);
}

void Call::set_result(int64_t index, nb::object value) {
  results_.resize(std::max<size_t>(results_.size(), index + 1));
  results_[index] = std::move(value);
}

void* Call::result(int64_t index, int64_t dtype, const int64_t* shape, int64_t rank) {
  hold_gil();
  void* data;
  set_result(index, environment_.tensors->empty(static_cast<DType>(dtype), shape, rank, &data));
  return data;
}

void Call::give(int64_t index, int64_t dtype, int64_t bits) {
  hold_gil();
  double number;
  std::memcpy(&number, &bits, sizeof number);
  set_result(index, dtype == kF64 ? nb::cast(number) : dtype == kBool ? nb::cast(bits != 0) : nb::cast(bits));
}

void Call::launch(int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles, int64_t scratch_bytes,
                  int64_t work) {
  if (tiles <= 0) return;
  if (launcher_) return launch_on_device(kernel, arguments, count, tiles, scratch_bytes);
  // Every launch counts for something, so that a long loop of tiny kernels lets go of the GIL too.
  if (!released_ && (work_with_gil_ += work + 2000) > kWorthReleasingGil) released_ = PyEval_SaveThread();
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

int64_t Call::offers(int64_t kernel) { return launcher_->offers(kernel); }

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

void Call::poll() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (now < next_poll_) return;
  if (std::exchange(next_poll_, now + kMillisecondsBetweenPolls) == 0) return;
  hold_gil();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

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
  hold_gil();
  if (launcher_) launcher_->settle();
  environment_.fail(site, to_list(values, count));
  throw std::runtime_error("a failed check raised no error");
}

void Call::call_extern(int64_t callee, const int64_t* values, int64_t count) {
  hold_gil();
  if (launcher_) launcher_->settle();
  const nb::object reply = environment_.call_extern(callee, to_list(values, count));
  received_.clear();
  for (nb::handle value : nb::object(reply[0])) received_.insert(received_.begin(), nb::cast<int64_t>(value));
  kept_.push_back(reply[1]);
}

int64_t Call::receive() {
  const int64_t value = received_.back();
  received_.pop_back();
  return value;
}

}  // namespace ss
