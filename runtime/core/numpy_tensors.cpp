// NumPy's arrays, through Python's buffer protocol. This does not import PyTorch.
#include <algorithm>
#include <cstring>

#include "tensors.h"
#include "threads.h"

namespace ss {
namespace {

constexpr struct {
  const char *name, *codes;
  int width;
} kArrayTypes[kDTypeCount] = {{"float64", "d", 8}, {"float32", "f", 4}, {"float16", "e", 2}, {"uint16", "H", 2},
                              {"int64", "lq", 8},  {"int32", "i", 4},   {"int16", "h", 2},   {"int8", "b", 1},
                              {"uint8", "B", 1},   {"bool", "?", 1}};

class NumPy final : public Tensors {
 public:
  NumPy() {
    const nb::object numpy = nb::module_::import_("numpy");
    array_type_ = numpy.attr("ndarray");
    empty_ = numpy.attr("empty");
    for (int i = 0; i < kDTypeCount; i++) dtypes_[i] = numpy.attr("dtype")(kArrayTypes[i].name);
  }

  bool view(PyObject* object, DType dtype, int rank, void** data, int64_t* shape) const override {
    if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != array_type_.ptr()) return false;
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
      PyErr_Clear();
      return false;
    }
    // Another byte order shows as a prefix to the code.
    const bool fits = buffer.ndim == rank && buffer.itemsize == kArrayTypes[dtype].width &&
                      std::strlen(buffer.format) == 1 && std::strchr(kArrayTypes[dtype].codes, buffer.format[0]) &&
                      reinterpret_cast<uintptr_t>(buffer.buf) % buffer.itemsize == 0;
    *data = buffer.buf;
    if (fits) std::copy_n(buffer.shape, rank, shape);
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
};

}  // namespace

std::unique_ptr<Tensors> numpy_tensors() { return std::make_unique<NumPy>(); }

}  // namespace ss
