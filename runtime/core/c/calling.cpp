// A call from C: it picks the code, runs it, and hands over the results only if all has gone well.
#include "../call.h"
#include "../cpus.h"
#include "../threads.h"
#include "arguments.h"
#include "cuda.h"
#include "memory.h"

namespace ss {
namespace {

std::vector<Tuning> tunings_for(const ss_code& code, const std::string& architecture) {
  std::vector<Tuning> found;
  for (size_t i = 0; i < code.tuning_count; i++) {
    const ss_tuning& tuning = code.tunings[i];
    const int64_t* picks = tuning.numbers + tuning.size_count;
    if (tuning.architecture != architecture) continue;
    found.emplace_back(std::vector(tuning.numbers, picks), std::vector(picks, picks + tuning.pick_count));
  }
  return found;
}

// What the first call of some code works out for all the later ones. It lasts until the process ends.
struct LoadedCode {
  struct OnGpu {
    OnGpu(const ss_code& code, int ordinal, const ss_gpu& served, const char* where)
        : kernels(code, ordinal, served, where), tunings(tunings_for(code, served.architecture)) {}

    cuda::StoredKernels kernels;
    std::vector<Tuning> tunings;
  };

  explicit LoadedCode(const ss_code& code) : signature(code.signature) {
    const std::vector<std::string> cpus = supported_cpus();
    for (const std::string& cpu : cpus) {
      for (size_t i = 0; i < code.host_count; i++) {
        if (code.hosts[i].cpu != cpu) continue;
        host = reinterpret_cast<Host>(code.hosts[i].run);
        tunings = tunings_for(code, cpu);
        return;
      }
    }
    throw Failure(SS_ARTIFACT_ERROR, ss_this_library.name + std::string(" was built for ") + code.hosts[0].cpu +
                                         ", which this CPU cannot run; build it with `ssc --arch " + cpus[0] + "`");
  }

  // Threads that make a first call together each load the code, and one of them is kept.
  static LoadedCode& of(ss_code& code) {
    void* known = __atomic_load_n(&code.loaded, __ATOMIC_ACQUIRE);
    if (known) return *static_cast<LoadedCode*>(known);
    auto made = std::make_unique<LoadedCode>(code);
    const bool is_first =
        __atomic_compare_exchange_n(&code.loaded, &known, made.get(), false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    return *(is_first ? made.release() : static_cast<LoadedCode*>(known));
  }

  Signature signature;
  Host host;
  std::vector<Tuning> tunings;
  std::map<int, OnGpu> gpus;  // by ordinal, under `cuda::lock`
};

class CCall final : public Call {
 public:
  CCall(Match& match, const Placement& placement, const ss_code& code, const ss_context& context, const Memory& memory)
      : Call(match, placement), code_(code), context_(context), memory_(memory) {}

  ~CCall() {
    for (const Result& result : results_) ss_free(result.tensor);
    for (const auto& [block, bytes] : intermediates_) memory_.release(block, bytes);
  }

  // Writes each result to its address. One whose address is null is freed.
  void hand_over(const ss_function& function, void* const* addresses) {
    Result* next = results_.begin();
    const auto write = [&](const ss_type& type, char* address, const Path&) {
      if (type.kind == SS_KIND_LIST) return write_bits(type, address, type.length);
      Result& result = *next++;
      if (type.kind != SS_KIND_TENSOR) return write_bits(type, address, result.bits);
      write_at(address, std::exchange(result.tensor, nullptr));
    };
    for (size_t i = 0; i < function.result_count; i++) {
      const ss_type& type = *function.results[i];
      std::vector<char> unwanted(addresses[i] ? 0 : type.bytes);
      for_each_leaf(type, addresses[i] ? static_cast<char*>(addresses[i]) : unwanted.data(), Path{nullptr, "", 0},
                    write);
      if (!addresses[i]) ss_free_value(&type, unwanted.data());
    }
  }

 private:
  struct Result {
    DLTensor* tensor;
    int64_t bits;
  };

  Result& result_at(int64_t index) {
    while (results_.size() <= static_cast<size_t>(index)) results_.push_back({nullptr, 0});
    return results_[index];
  }
  void* make_result(int64_t index, DType dtype, const int64_t* shape, int64_t rank) override {
    DLTensor*& tensor = result_at(index).tensor;
    ss_free(std::exchange(tensor, memory_.empty(dtype, shape, rank).release()));
    return tensor->data;
  }
  void give(int64_t index, int64_t, int64_t bits) override { result_at(index).bits = bits; }
  void raise(int64_t site, const int64_t* values, int64_t) override { fail_check(code_.sites[site], values); }
  void* take_memory(int64_t bytes) override {
    if (intermediates_.size() == intermediates_.capacity()) intermediates_.reserve(2 * intermediates_.size() + 4);
    return intermediates_.emplace_back(memory_.allocate(bytes), bytes).first;
  }
  void return_memory(void* block) override {
    const auto found =
        std::find_if(intermediates_.begin(), intermediates_.end(), [&](auto x) { return x.first == block; });
    memory_.release(block, found->second);
    intermediates_.erase(found);
  }
  bool allows_tf32() override { return context_.allows_tf32; }

  const ss_code& code_;
  const ss_context& context_;
  const Memory& memory_;
  SmallVector<Result> results_;
  std::vector<std::pair<void*, size_t>> intermediates_;
};

// SplitMix64, so the seeds are those that Python's calls on arrays draw after `shapescript.manual_seed`.
int64_t draw_seed(ss_context& context) {
  uint64_t bits = __atomic_add_fetch(&context.seed, 0x9E3779B97F4A7C15, __ATOMIC_RELAXED);
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return (bits ^ bits >> 31) >> 1;
}

void call_function(const ss_function& function, ss_context& context, const void* const* addresses,
                   void* const* results) {
  const Arguments arguments(function, addresses);
  ss_code& code = arguments.code();
  LoadedCode& loaded = LoadedCode::of(code);
  const Memory memory(context, arguments.device());
  const auto seed = function.is_random ? memory.empty(kI64, nullptr, 0) : nullptr;
  if (seed) {
    const int64_t drawn = draw_seed(context);
    memory.copy_in(seed->data, &drawn, sizeof drawn);
  }
  Match match(loaded.signature);
  arguments.check(match, seed ? seed->data : nullptr);
  const std::vector<Memory::Tensor> defaults = arguments.supply_defaults(match, memory);
  const auto run = [&](const Placement& placement, const std::vector<Tuning>& tunings) {
    CCall call(match, placement, code, context, memory);
    call.run(loaded.host, ss_this_library.value_checks, tunings);
    call.hand_over(function, results);
  };
  if (!code.is_for_gpu) {
    return run({nullptr, nullptr, context.threads > 0 ? context.threads : default_threads(), memory.is_plain()},
               loaded.tunings);
  }
  const std::lock_guard guard(cuda::lock());
  Driver::raise_failed_check();
  const int ordinal = arguments.device().device_id;
  auto gpu = loaded.gpus.find(ordinal);
  if (gpu == loaded.gpus.end()) {
    gpu =
        loaded.gpus.try_emplace(ordinal, code, ordinal, cuda::code_for(ordinal, function.where), function.where).first;
  }
  run({&gpu->second.kernels, context.stream, 0, false}, gpu->second.tunings);
}

ss_context default_context;

}  // namespace
}  // namespace ss

ss_status ss_call(const ss_function* function, ss_context* context, const void* const* arguments,
                  void* const* results) {
  return ss::reporting(
      [&] { ss::call_function(*function, context ? *context : ss::default_context, arguments, results); });
}
