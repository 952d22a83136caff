// What Python sees of the core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "call.h"
#include "library.h"
#include "threads.h"

namespace ss {
namespace {

// A compiled function, with the checks on its arguments.
class Entry {
 public:
  Entry(const nb::bytes& library, const nb::list& leaves, const nb::list& generics, bool value_checks, nb::object fail,
        nb::object call_extern, nb::object launcher)
      : library_(library.c_str(), library.size()),
        host_(reinterpret_cast<Host>(library_.symbol("ss_host"))),
        signature_(leaves, generics),
        callbacks_{std::move(fail), std::move(call_extern), std::move(launcher)},
        value_checks_(value_checks) {
    Torch::get();
  }

  // A single result, a tuple of any other number, or NotImplemented if the arguments are not exactly right.
  nb::object operator()(const nb::tuple& arguments) const {
    Slots settings(kFirstGeneric + signature_.generic_count()), leaves(signature_.leaf_count());
    if (arguments.size() != signature_.leaf_count() ||
        !signature_.accepts(&PyTuple_GET_ITEM(arguments.ptr(), 0), settings.data() + kFirstGeneric, leaves.data())) {
      return nb::not_implemented();
    }
    const bool on_cpu = callbacks_.launcher.is_none();
    const int workers =
        on_cpu ? usable_threads(Torch::get().threads()) : nb::cast<int>(callbacks_.launcher.attr("workers"));
    settings.data()[kValueChecks] = value_checks_;
    settings.data()[kWorkers] = workers;
    std::vector<nb::object> results = Call(callbacks_, workers).run(host_, settings.data(), leaves.data());
    return results.size() == 1 ? std::move(results[0]) : nb::tuple(nb::cast(results));
  }

 private:
  Library library_;
  Host host_;
  Signature signature_;
  Callbacks callbacks_;
  bool value_checks_;
};

}  // namespace

NB_MODULE(_core, module) {
  nb::set_leak_warnings(false);  // Functions live in imported modules until the process ends.
  nb::class_<Entry>(module, "Entry")
      .def(nb::init<const nb::bytes&, const nb::list&, const nb::list&, bool, nb::object, nb::object, nb::object>(),
           nb::arg("library"), nb::arg("leaves"), nb::arg("generics"), nb::arg("value_checks"), nb::arg("fail"),
           nb::arg("call_extern"), nb::arg("launcher").none())
      .def("run", &Entry::operator());
  module.def("supported_cpus", &supported_cpus);
}

}  // namespace ss
