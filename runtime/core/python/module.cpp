// What Python sees of the core. `_core.pyi` describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../cpus.h"
#include "library.h"
#include "peaks.h"
#include "python_call.h"

namespace ss {
namespace {

bool is_profiling = false;  // Whether a `shapescript.profile` is open. The GIL guards it.

// A compiled function, with the checks on its arguments.
class Entry {
 public:
  // `launcher` is None for CPU kernels, a `Gpu`, an `Interpreter` or a `Recorder`. `device` is PyTorch's name for one,
  // "numpy", or "dry" for a `Recorder`. `observe()` gives the observer of a call that is profiled. `path` is empty, or
  // names a file with the library in it.
  Entry(const nb::bytes& library, const std::vector<int64_t>& signature, bool value_checks, nb::object fail,
        nb::object call_extern, nb::object launcher, const std::string& device, nb::object observe,
        const std::string& path)
      : library_(library.c_str(), library.size(), path),
        host_(reinterpret_cast<Host>(library_.symbol("ss_host"))),
        signature_(signature.data()),
        environment_{device == "numpy" ? numpy_tensors()
                     : device == "dry" ? dry_tensors(launcher.attr("empty"))
                                       : torch_tensors(device),
                     nullptr, nullptr, std::move(fail), std::move(call_extern)},
        launcher_(std::move(launcher)),
        observe_(std::move(observe)),
        value_checks_(value_checks) {
    if (nb::isinstance<PythonGpu>(launcher_)) {
      PythonGpu* gpu = nb::cast<PythonGpu*>(launcher_);
      environment_.launcher = gpu;
      environment_.gpu = gpu;
    } else if (!launcher_.is_none()) {
      wrapper_.reset(device == "dry" ? new DryLauncher(launcher_) : new InterpretedLauncher(launcher_));
      environment_.launcher = wrapper_.get();
    }
  }

  nb::object run(const nb::tuple& leaves) const {
    Match match(signature_);
    if (!read(leaves, match) || match.solve()) return nb::not_implemented();
    if (match.has_mutable() && !match.overlaps().empty()) return nb::not_implemented();
    Driver::raise_failed_check();
    if (match.has_mutable()) note_writes(leaves, match);  // This comes first, as a call that fails may write a part.
    if (is_profiling || environment_.tensors->is_profiled()) {
      return PythonCall(match, environment_).observed(observe_(), host_, value_checks_, tunings_);
    }
    return PythonCall(match, environment_)(host_, value_checks_, tunings_);
  }

  void tune(std::vector<Tuning> tunings) {
    for (const Tuning& tuning : tunings) {
      if (static_cast<int>(tuning.first.size()) > signature_.generic_count) {
        throw nb::value_error("a tuning has too many sizes");
      }
    }
    tunings_ = std::move(tunings);
  }

 private:
  static bool read_number(PyObject* object, const Leaf& leaf, Match& match) {
    int64_t bits;
    if (leaf.kind == Leaf::kFloat) {
      if (!PyFloat_CheckExact(object)) return false;
      const double number = PyFloat_AS_DOUBLE(object);
      std::memcpy(&bits, &number, sizeof number);
    } else {
      if (leaf.kind == Leaf::kBool ? !PyBool_Check(object) : !PyLong_CheckExact(object)) return false;
      int overflows;
      bits = PyLong_AsLongLongAndOverflow(object, &overflows);
      if (overflows) return false;
    }
    match.add_number(leaf, bits);
    return true;
  }

  // It is false unless each leaf is of exactly the right type, and autograd need not see the call.
  bool read(const nb::tuple& leaves, Match& match) const {
    const Tensors& tensors = *environment_.tensors;
    const bool tracks_gradients = tensors.is_grad_enabled();
    const size_t count = PyTuple_GET_SIZE(leaves.ptr());
    const auto read_leaf = [&](const Leaf& leaf) {
      if (match.count() == count) return false;
      PyObject* object = PyTuple_GET_ITEM(leaves.ptr(), match.count());
      if (leaf.kind != Leaf::kTensor) return read_number(object, leaf, match);
      return tensors.read(object, leaf, match) && !(tracks_gradients && tensors.requires_grad(object));
    };
    return match.read(read_leaf) && match.count() == count;
  }

  void note_writes(const nb::tuple& leaves, const Match& match) const {
    nb::list written;
    for (size_t i = 0; i < match.count(); i++) {
      if (match.argument(i).leaf->is_mutable) written.append(leaves[i]);
    }
    environment_.tensors->note_writes(written);
  }

  Library library_;
  Host host_;
  Signature signature_;
  Environment environment_;
  nb::object launcher_, observe_;
  std::unique_ptr<Launcher> wrapper_;
  std::vector<Tuning> tunings_;
  bool value_checks_;
};

auto overlaps(const std::vector<std::tuple<uintptr_t, uintptr_t, size_t, bool>>& given) {
  std::vector<Span> spans;
  for (const auto& [begin, end, position, is_mutable] : given) spans.push_back({begin, end, position, is_mutable});
  return find_overlaps(spans.data(), spans.data() + spans.size());
}

auto dtypes() {
  std::vector<std::pair<std::string, std::string>> names;
  for (const auto& dtype : kDTypes) names.emplace_back(dtype.name, long_name(dtype.encoding, dtype.bits));
  return names;
}

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // Functions live in imported modules until the process ends.
  module.attr("INTERFACE") = 4;
  nb::class_<Entry>(module, "Entry")
      .def(nb::init<const nb::bytes&, const std::vector<int64_t>&, bool, nb::object, nb::object, nb::object,
                    const std::string&, nb::object, const std::string&>(),
           nb::arg("library"), nb::arg("signature"), nb::arg("value_checks"), nb::arg("fail"), nb::arg("call_extern"),
           nb::arg("launcher").none(), nb::arg("device"), nb::arg("observe"), nb::arg("path"))
      .def("run", &Entry::run)
      .def("tune", &Entry::tune);
  nb::class_<Driver>(module, "Driver")
      .def_static("open", &Driver::open, nb::rv_policy::reference)
      .def("version", &Driver::version)
      .def("capability", &Driver::capability)
      .def("shared_bytes", [](Driver& self, int ordinal) { return self.attribute(ordinal, cu::kMostSharedBytes); });
  nb::class_<PythonGpu>(module, "Gpu")
      .def(nb::init<Driver&, int, nb::object, nb::object>())
      .def("copy", [](PythonGpu& self, uint64_t into, uint64_t address, size_t bytes) {
        self.copy(into, address, bytes, self.stream());
      });
  module.def("synchronize", [] { Driver::synchronize(PythonGpu::without_gil); });
  module.def("set_profiling", [](bool is_on) { is_profiling = is_on; });
  module.def("multiply_and_add", &multiply_and_add);
  module.def("read_through", &read_through);
  module.def("supported_cpus", &supported_cpus);
  module.def("note_mapped", &kept::note_mapped);
  module.def("forget", &kept::forget);
  module.def("kept_bytes", &kept::total_bytes);
  module.def("overlaps", &overlaps);
  module.def("dtypes", &dtypes);
}

}  // namespace ss
