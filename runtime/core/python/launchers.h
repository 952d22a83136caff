// The launchers that Python objects stand behind.
#pragma once

#include <cstring>
#include <map>

#include "../gpu.h"
#include "tensors.h"

namespace ss {

// A GPU, whose code, stream and tf32 setting come from a `Kernels` of `cuda/gpu.py`.
class PythonGpu final : public Gpu {
 public:
  PythonGpu(Driver& driver, int ordinal, nb::object kernels, nb::object fail)
      : Gpu(driver, ordinal,
            [fail](int64_t site, const int64_t* values, int64_t count) { fail(site, to_list(values, count)); }),
        kernels_(kernels),
        stream_(kernels.attr("stream")),
        allows_tf32_(kernels.attr("allows_tf32")) {}

  void* stream() const { return reinterpret_cast<void*>(nb::cast<uintptr_t>(stream_())); }
  bool allows_tf32() const { return nb::cast<bool>(allows_tf32_()); }
  bool is_tf32(int64_t kernel) override {
    if (const auto known = is_tf32_.find(kernel); known != is_tf32_.end()) return known->second;
    const bool answer = nb::cast<bool>(kernels_.attr("is_tf32")(kernel));
    return is_tf32_[kernel] = answer;
  }

  static void without_gil(const std::function<void()>& wait) {
    const nb::gil_scoped_release release;
    wait();
  }

 private:
  std::optional<Image> image(int64_t kernel) override {
    const nb::object code = kernels_.attr("image")(kernel);
    if (code.is_none()) return std::nullopt;
    const nb::bytes content = nb::cast<nb::bytes>(code.attr("content"));
    return Image{std::string(content.c_str(), content.size()), nb::cast<unsigned>(code.attr("threads")),
                 nb::cast<unsigned>(code.attr("shared_bytes")), nb::cast<size_t>(code.attr("parameters"))};
  }
  void unlocked(const std::function<void()>& wait) override { without_gil(wait); }

  const nb::object kernels_, stream_, allows_tf32_;
  std::map<int64_t, bool> is_tf32_;
};

// Wraps an `Interpreter` from `cuda/interpreter.py`.
class InterpretedLauncher : public Launcher {
 public:
  explicit InterpretedLauncher(nb::object interpreter) : interpreter_(std::move(interpreter)) {}

  int workers() const override { return nb::cast<int>(interpreter_.attr("workers")); }
  bool offers(int64_t kernel) override { return nb::cast<bool>(interpreter_.attr("offers")(kernel)); }
  void launch(int64_t kernel, std::vector<int64_t> arguments, int64_t programs, void*) override {
    interpreter_.attr("launch")(kernel, to_list(arguments.data(), arguments.size()), programs);
  }
  void read(void* into, const void* address, int64_t bytes, void*) override {
    settle();
    std::memcpy(into, address, bytes);
  }
  void clear(void* address, int64_t bytes, void*) override { std::memset(address, 0, bytes); }
  void settle() override { interpreter_.attr("settle")(); }

 protected:
  nb::object interpreter_;
};

// Wraps a `Recorder` from `call/dry_run.py`, whose tensors have no memory.
class DryLauncher final : public InterpretedLauncher {
 public:
  using InterpretedLauncher::InterpretedLauncher;

  void read(void* into, const void*, int64_t bytes, void*) override {
    const int64_t bits = nb::cast<int64_t>(interpreter_.attr("read")());
    std::memcpy(into, &bits, bytes);
  }
  void* exchange(void*) override { return reinterpret_cast<void*>(kNowhere); }
  void settle() override {}
};

}  // namespace ss
