// What Python sees of the core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "call.h"
#include "gpu.h"
#include "library.h"
#include "threads.h"
#include "tuning.h"

namespace ss {
namespace {

// A compiled function, with the checks on its arguments.
class Entry {
 public:
  // `launcher` is None for CPU kernels, a `Gpu`, an `Interpreter` or a `Recorder`. `device` is PyTorch's name for one,
  // "numpy", or "dry" for a `Recorder`.
  Entry(const nb::bytes& library, const nb::list& leaves, const nb::list& generics, bool value_checks, nb::object fail,
        nb::object call_extern, nb::object launcher, const std::string& device)
      : library_(library.c_str(), library.size()),
        host_(reinterpret_cast<Host>(library_.symbol("ss_host"))),
        signature_(leaves, generics),
        environment_{device == "numpy" ? numpy_tensors()
                     : device == "dry" ? dry_tensors(launcher.attr("empty"))
                                       : torch_tensors(device),
                     nullptr, std::move(fail), std::move(call_extern)},
        launcher_(std::move(launcher)),
        value_checks_(value_checks) {
    if (nb::isinstance<Gpu>(launcher_)) {
      environment_.launcher = nb::cast<Gpu*>(launcher_);
    } else if (!launcher_.is_none()) {
      wrapper_.reset(device == "dry" ? new DryLauncher(launcher_) : new InterpretedLauncher(launcher_));
      environment_.launcher = wrapper_.get();
    }
  }

  // A single result, a tuple of any other number, or NotImplemented if the arguments are not exactly right.
  nb::object operator()(const nb::tuple& arguments) const {
    Slots settings(kFirstGeneric + signature_.generic_count()), leaves(signature_.leaf_count());
    if (arguments.size() != signature_.leaf_count() ||
        !signature_.accepts(*environment_.tensors, &PyTuple_GET_ITEM(arguments.ptr(), 0),
                            settings.data() + kFirstGeneric, leaves.data())) {
      return nb::not_implemented();
    }
    Driver::raise_failed_check();
    const int workers =
        environment_.launcher ? environment_.launcher->workers() : usable_threads(environment_.tensors->threads());
    settings.data()[kValueChecks] = value_checks_;
    settings.data()[kWorkers] = workers;
    const auto* picks = nearest_picks(tunings_, settings.data() + kFirstGeneric);
    std::vector<nb::object> results = Call(environment_, workers, picks).run(host_, settings.data(), leaves.data());
    return results.size() == 1 ? std::move(results[0]) : nb::tuple(nb::cast(results));
  }

  void tune(std::vector<Tuning> tunings) {
    for (const Tuning& tuning : tunings) {
      if (tuning.first.size() > signature_.generic_count()) throw nb::value_error("a tuning has too many sizes");
    }
    tunings_ = std::move(tunings);
  }

 private:
  Library library_;
  Host host_;
  Signature signature_;
  Environment environment_;
  nb::object launcher_;
  std::unique_ptr<Launcher> wrapper_;
  std::vector<Tuning> tunings_;
  bool value_checks_;
};

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // Functions live in imported modules until the process ends.
  nb::class_<Entry>(module, "Entry")
      .def(nb::init<const nb::bytes&, const nb::list&, const nb::list&, bool, nb::object, nb::object, nb::object,
                    const std::string&>(),
           nb::arg("library"), nb::arg("leaves"), nb::arg("generics"), nb::arg("value_checks"), nb::arg("fail"),
           nb::arg("call_extern"), nb::arg("launcher").none(), nb::arg("device") = "cpu")
      .def("run", &Entry::operator())
      .def("tune", &Entry::tune);
  nb::class_<Driver>(module, "Driver")
      .def_static("open", &Driver::open, nb::rv_policy::reference)
      .def("version", &Driver::version)
      .def("capability",
           [](Driver& self, int ordinal) {
             return self.attribute(ordinal, cu::kMajor) * 10 + self.attribute(ordinal, cu::kMinor);
           })
      .def("shared_bytes", [](Driver& self, int ordinal) { return self.attribute(ordinal, cu::kMostSharedBytes); });
  nb::class_<Gpu>(module, "Gpu").def(nb::init<Driver&, int, nb::object, nb::object>()).def("copy", &Gpu::copy);
  module.def("synchronize", &Driver::synchronize);
  module.def("supported_cpus", &supported_cpus);
}

}  // namespace ss
