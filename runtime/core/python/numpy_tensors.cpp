// NumPy's arrays, through Python's buffer protocol. This does not import PyTorch.
#include "../threads.h"
#include "tensors.h"

namespace ss {
namespace {

class NumPy final : public Tensors {
 public:
  NumPy() {
    const nb::object numpy = nb::module_::import_("numpy");
    array_type_ = numpy.attr("ndarray");
    empty_ = numpy.attr("empty");
    for (int i = 0; i < kDTypeCount; i++) {
      dtypes_[i] =
          numpy.attr("dtype")(long_name(i == kBF16 ? kUnsigned : kDTypes[i].encoding, kDTypes[i].bits).c_str());
      codes_[i] = nb::str(dtypes_[i].attr("char")).c_str()[0];
    }
  }

  bool read(PyObject* object, const Leaf& leaf, Match& match) const override {
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != array_type_.ptr()) return false;
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
      PyErr_Clear();
      return false;
    }
    // Another byte order shows as a prefix to the code. A `long long` has a code of its own, but is a `long` here.
    const char code = buffer.format[0] == 'q' ? 'l' : buffer.format[0];
    const bool fits = code == codes_[leaf.dtype] && !buffer.format[1] && buffer.itemsize == width_of(leaf.dtype) &&
                      reinterpret_cast<uintptr_t>(buffer.buf) % buffer.itemsize == 0 &&
                      !(leaf.is_mutable && buffer.readonly);
    if (fits) match.add_tensor(leaf, buffer.buf, buffer.shape, buffer.ndim);
    PyBuffer_Release(&buffer);
    return fits;
  }

  nb::object empty(DType dtype, const int64_t* shape, int64_t rank, void** data) const override {
    nb::object result = empty_(to_list(shape, rank), dtypes_[dtype]);
    Py_buffer buffer;
    if (PyObject_GetBuffer(result.ptr(), &buffer, PyBUF_WRITABLE) != 0) throw nb::python_error();
    *data = buffer.buf;
    PyBuffer_Release(&buffer);
    return result;
  }

  int threads() const override { return default_threads(); }

 private:
  nb::object array_type_, empty_, dtypes_[kDTypeCount];
  char codes_[kDTypeCount];  // as the buffer protocol spells the dtypes
};

}  // namespace

std::unique_ptr<Tensors> numpy_tensors() { return std::make_unique<NumPy>(); }

}  // namespace ss
