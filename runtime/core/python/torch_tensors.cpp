// PyTorch's tensors, through DLPack's exchange table and the Python API.
#include <algorithm>
#include <stdexcept>

#include "tensors.h"

namespace ss {
namespace {

// DLPack's `DLTensor`.
struct DLTensor {
  void* data;
  int32_t device_type, device_id, rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

constexpr int kCpuDevice = 1, kCudaDevice = 2;

nb::object call(const nb::object& function, PyObject* argument) {
  return checked(PyObject_CallOneArg(function.ptr(), argument));
}

// DLPack's `DLPackExchangeAPI`, version 1.
struct Exchange {
  uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*borrow)(void* object, DLTensor* out);
};

class Torch final : public Tensors {
 public:
  explicit Torch(const std::string& device);

  bool read(PyObject* object, const Leaf& leaf, Match& match) const override;
  nb::object empty(DType dtype, const int64_t* shape, int64_t rank, void** data) const override;
  int threads() const override;
  bool is_grad_enabled() const override;
  bool is_profiled() const override { return PyDict_GetItem(profiler_globals_.ptr(), profiler_flag_.ptr()) == Py_True; }
  bool requires_grad(PyObject* tensor) const override;
  void note_writes(const nb::list& tensors) const override { increment_version_(tensors); }

 private:
  const Exchange* exchange_;
  int gpu_;  // -1 for the CPU
  nb::object tensor_type_, parameter_type_, is_neg_, untyped_storage_, nbytes_, storage_offset_, requires_grad_;
  nb::object increment_version_, is_grad_enabled_, get_num_threads_, empty_, device_, keywords_, dtypes_[kDTypeCount];
  nb::object profiler_globals_, profiler_flag_;
};

Torch::Torch(const std::string& device) {
  nb::object torch = nb::module_::import_("torch");
  tensor_type_ = torch.attr("Tensor");
  nb::object capsule = tensor_type_.attr("__dlpack_c_exchange_api__");
  exchange_ = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!exchange_) throw nb::python_error();
  if (exchange_->major != 1 || !exchange_->borrow) throw std::runtime_error("this PyTorch has an unknown DLPack table");
  parameter_type_ = torch.attr("nn").attr("Parameter");
  is_neg_ = tensor_type_.attr("is_neg");
  untyped_storage_ = tensor_type_.attr("untyped_storage");
  storage_offset_ = tensor_type_.attr("storage_offset");
  nbytes_ = torch.attr("UntypedStorage").attr("nbytes");
  requires_grad_ = checked(PyUnicode_InternFromString("requires_grad"));
  increment_version_ = torch.attr("autograd").attr("graph").attr("increment_version");
  is_grad_enabled_ = torch.attr("is_grad_enabled");
  profiler_globals_ = torch.attr("autograd").attr("profiler").attr("__dict__");
  profiler_flag_ = checked(PyUnicode_InternFromString("_is_profiler_enabled"));
  get_num_threads_ = torch.attr("get_num_threads");
  empty_ = torch.attr("empty_strided");
  device_ = torch.attr("device")(device.c_str());
  gpu_ = device == "cpu" ? -1 : nb::cast<int>(device_.attr("index"));
  keywords_ =
      nb::make_tuple(checked(PyUnicode_InternFromString("dtype")), checked(PyUnicode_InternFromString("device")));
  for (int i = 0; i < kDTypeCount; i++)
    dtypes_[i] = torch.attr(long_name(kDTypes[i].encoding, kDTypes[i].bits).c_str());
}

bool Torch::read(PyObject* object, const Leaf& leaf, Match& match) const {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != tensor_type_.ptr() && type != parameter_type_.ptr()) return false;
  DLTensor tensor;
  if (exchange_->borrow(object, &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  const bool is_here =
      gpu_ < 0 ? tensor.device_type == kCpuDevice : tensor.device_type == kCudaDevice && tensor.device_id == gpu_;
  if (!is_here || tensor.code != kDTypes[leaf.dtype].encoding || tensor.bits != kDTypes[leaf.dtype].bits) return false;
  int64_t count = 1;
  bool is_dense = true;
  for (int i = tensor.rank - 1; i >= 0; i--) {
    is_dense &= !tensor.strides || tensor.shape[i] == 1 || tensor.strides[i] == count;
    count = static_cast<int64_t>(static_cast<uint64_t>(count) * tensor.shape[i]);
  }
  const char* data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  match.add_tensor(leaf, data, tensor.shape, tensor.rank);
  if (count > 0) {
    // DLPack ignores the negative bit, and whether the storage still covers the tensor.
    const int width = tensor.bits / 8;
    if (!is_dense || !tensor.data || reinterpret_cast<uintptr_t>(data) % width) return false;
    if (call(is_neg_, object).ptr() == Py_True) return false;
    const int64_t room = PyLong_AsLongLong(call(nbytes_, call(untyped_storage_, object).ptr()).ptr()) / width;
    if (room < count + PyLong_AsLongLong(call(storage_offset_, object).ptr())) return false;
  }
  return true;
}

bool Torch::requires_grad(PyObject* tensor) const {
  return checked(PyObject_GetAttr(tensor, requires_grad_.ptr())).ptr() == Py_True;
}

bool Torch::is_grad_enabled() const { return checked(PyObject_CallNoArgs(is_grad_enabled_.ptr())).ptr() == Py_True; }

int Torch::threads() const { return PyLong_AsLong(checked(PyObject_CallNoArgs(get_num_threads_.ptr())).ptr()); }

nb::object Torch::empty(DType dtype, const int64_t* shape, int64_t rank, void** data) const {
  // PyTorch parses `empty_strided(sizes, strides)` faster than any spelling of `empty`.
  nb::object sizes = checked(PyTuple_New(rank)), strides = checked(PyTuple_New(rank));
  uint64_t stride = 1;
  for (int64_t i = rank - 1; i >= 0; i--) {
    PyTuple_SET_ITEM(sizes.ptr(), i, checked(PyLong_FromLongLong(shape[i])).release().ptr());
    PyTuple_SET_ITEM(strides.ptr(), i, checked(PyLong_FromLongLong(stride)).release().ptr());
    stride *= shape[i] ? shape[i] : 1;
  }
  PyObject* arguments[] = {sizes.ptr(), strides.ptr(), dtypes_[dtype].ptr(), device_.ptr()};
  nb::object result = checked(PyObject_Vectorcall(empty_.ptr(), arguments, 2, keywords_.ptr()));
  DLTensor tensor;
  if (reinterpret_cast<PyObject*>(Py_TYPE(result.ptr())) != tensor_type_.ptr()) {
    throw std::runtime_error("compiled code cannot run while PyTorch makes tensors of another class");
  }
  if (exchange_->borrow(result.ptr(), &tensor) != 0) throw nb::python_error();
  if (!tensor.data && std::find(shape, shape + rank, 0) == shape + rank) {
    throw std::runtime_error("compiled code cannot run while PyTorch makes tensors that have no memory");
  }
  *data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  return result;
}

}  // namespace

std::unique_ptr<Tensors> torch_tensors(const std::string& device) { return std::make_unique<Torch>(device); }

}  // namespace ss
