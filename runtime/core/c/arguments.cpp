#include "arguments.h"

namespace ss {
namespace {

const char* first_element(const DLTensor& tensor) {
  return reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
}

}  // namespace

Arguments::Arguments(const ss_function& function, const void* const* addresses)
    : function_(function),
      addresses_(addresses),
      dtypes_(function.variable_count, -1),
      device_{ss_this_library.has_cpu ? kDLCPU : kDLCUDA, 0} {
  for (size_t i = 0; i < function.parameter_count; i++) {
    const ss_parameter& parameter = function.parameters[i];
    if (!addresses[i])
      fail(parameter, parameter.name, SS_DTYPE_ERROR, "should be " + std::string(parameter.type->text) + ", got NULL");
    const auto add = [&](const ss_type& type, const char* address, const Path&) {
      values_.push_back({&type, address});
      if (type.kind == SS_KIND_LIST) {
        const ss_list list = read_at<ss_list>(address);
        if (list.length > 0 && !list.items) fail(SS_DTYPE_ERROR, "has a length, but its items are NULL");
      } else if (type.kind == SS_KIND_TENSOR) {
        const DLTensor* tensor = read_at<const DLTensor*>(address);
        has_absent_ |= !tensor;
        if (!tensor && type.defaults) return;
        if (!tensor) fail(SS_DTYPE_ERROR, "should be a tensor " + std::string(type.text) + ", got NULL");
        check_device(*tensor);
        check_dtype(*tensor, type, parameter);
        check_layout(*tensor);
      }
    };
    for_each_leaf(*parameter.type, static_cast<const char*>(addresses[i]), Path{nullptr, parameter.name, 0}, add);
  }
  // A dtype variable that only the elements of an empty list could have revealed takes the first dtype that it admits.
  for (size_t i = 0; i < dtypes_.size(); i++)
    dtypes_[i] = dtypes_[i] < 0 ? function.variables[i].dtypes[0] : dtypes_[i];
}

void Arguments::check_device(const DLTensor& tensor) {
  const int32_t type = read_at<int32_t>(&tensor.device.device_type);
  const bool is_cpu = type == kDLCPU || type == kDLCUDAHost;
  const ss_library& library = ss_this_library;
  if (is_cpu ? !library.has_cpu : type != kDLCUDA || !library.has_gpu) {
    const std::string wanted = !library.has_gpu ? "cpu" : library.has_cpu ? "cpu or cuda" : "cuda";
    fail(SS_DEVICE_ERROR, "should be on " + wanted + ", got " + (is_cpu ? "cpu" : show_device(tensor.device)));
  }
  const DLDevice device = is_cpu ? DLDevice{kDLCPU, 0} : tensor.device;
  if (has_device_ && (device.device_type != device_.device_type || device.device_id != device_.device_id)) {
    fail(SS_DEVICE_ERROR,
         "should be on " + show_device(device_) + " like the tensors before it, got " + show_device(device));
  }
  device_ = device, has_device_ = true;
}

void Arguments::check_dtype(const DLTensor& tensor, const ss_type& type, const ss_parameter& parameter) {
  const int found = dtype_number(tensor.dtype);
  if (type.variable < 0) {
    if (found == type.dtype) return;
    const bool is_right_kind = show_kind(tensor.dtype) == show_kind(dlpack_dtype(type.dtype));
    if (!parameter.is_mutable || !is_right_kind) fail(SS_DTYPE_ERROR, wrong_dtype(type.dtype, tensor.dtype));
    fail(SS_DTYPE_ERROR, "is `mut`, so it must hold exactly " + std::string(kDTypes[type.dtype].name));
  }
  const ss_variable& variable = function_.variables[type.variable];
  const int* const last = variable.dtypes + variable.dtype_count;
  if (std::find(variable.dtypes, last, found) == last) {
    std::string admitted;
    for (const int* each = variable.dtypes; each != last; each++) admitted += kDTypes[*each].name + std::string(", ");
    fail(SS_DTYPE_ERROR, "should hold one of " + admitted + "got " + show_dtype(tensor.dtype));
  }
  int& chosen = dtypes_[type.variable];
  if (chosen >= 0 && chosen != found) {
    fail(SS_DTYPE_ERROR,
         "should hold " + std::string(variable.name) + " = " + kDTypes[chosen].name + ", got " + kDTypes[found].name);
  }
  chosen = found;
}

void Arguments::check_layout(const DLTensor& tensor) const {
  const int rank = tensor.ndim, width = tensor.dtype.bits / 8;
  if (rank < 0 || (rank > 0 && !tensor.shape)) fail(SS_SHAPE_ERROR, "has no shape");
  // An empty tensor's other sizes must not overflow either, as compiled code multiplies them.
  int64_t count = 1;
  bool is_empty = false, is_contiguous = true;
  for (int i = rank - 1; i >= 0; i--) {
    const int64_t size = tensor.shape[i];
    is_empty |= size == 0;
    is_contiguous &= !tensor.strides || size == 1 || tensor.strides[i] == count;
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) || count > INT64_MAX / 8) {
      fail(SS_SHAPE_ERROR, "has the impossible shape " + show_shape(tensor.shape, rank));
    }
  }
  if (is_empty) return;
  if (!is_contiguous) fail(SS_SHAPE_ERROR, "should be contiguous, got strides " + show_shape(tensor.strides, rank));
  if (!tensor.data) fail(SS_DEVICE_ERROR, "has no memory: its data is NULL");
  if (reinterpret_cast<uintptr_t>(first_element(tensor)) & (width - 1)) {
    fail(SS_DEVICE_ERROR, "should start at a multiple of " + std::to_string(width) + " bytes");
  }
}

ss_code& Arguments::code() const {
  const bool is_for_gpu = device_.device_type == kDLCUDA;
  for (ss_code* code = function_.codes; code != function_.codes + function_.code_count; code++) {
    if (code->is_for_gpu == is_for_gpu && std::equal(dtypes_.begin(), dtypes_.end(), code->dtypes)) return *code;
  }
  std::string options = is_for_gpu ? "--target cuda" : "--target cpu";
  for (size_t i = 0; i < dtypes_.size(); i++) {
    options += " -D " + std::string(function_.variables[i].name) + "=" + kDTypes[dtypes_[i]].name;
  }
  throw Failure(SS_ARTIFACT_ERROR, ss_this_library.name +
                                       (" has no code for this call of `" + std::string(function_.name)) +
                                       "`; build it with `ssc " + options + "`");
}

void Arguments::check(Match& match, const void* seed) const {
  match.read([&](const Leaf& leaf) {
    if (match.count() == values_.size()) {
      match.add_tensor(leaf, seed, nullptr, 0);
    } else if (const Value& value = values_[match.count()]; leaf.kind == Leaf::kTensor) {
      const DLTensor* tensor = read_at<const DLTensor*>(value.address);
      tensor ? match.add_tensor(leaf, first_element(*tensor), tensor->shape, tensor->ndim) : match.add_absent(leaf);
    } else {
      match.add_number(leaf, read_bits(*value.type, value.address));
    }
    return true;
  });
  if (const auto mismatch = match.solve()) {
    fail_at(mismatch->position, SS_SHAPE_ERROR, wrong_shape(match, *mismatch, *values_[mismatch->position].type));
  }
  if (!match.has_mutable()) return;
  for (const auto& [written, other] : match.overlaps()) {
    fail_at(written, SS_SHAPE_ERROR, "is `mut`, but shares memory with `" + locate(other).second + "`");
  }
}

std::vector<Memory::Tensor> Arguments::supply_defaults(Match& match, const Memory& memory) const {
  std::vector<Memory::Tensor> made;
  for (size_t i = 0; has_absent_ && i < values_.size(); i++) {
    if (match.argument(i).rank != Match::kAbsent) continue;
    const Leaf& leaf = *match.argument(i).leaf;
    std::vector<int64_t> shape;
    for (const Extent& extent : leaf.extents) {
      shape.push_back(match.evaluate(extent, Match::kUnsolved).value_or(-1));
      if (shape.back() < 0) fail_at(i, SS_SHAPE_ERROR, "is left out, and these sizes give it no shape");
    }
    void* data = made.emplace_back(memory.empty(leaf.dtype, shape.data(), shape.size()))->data;
    size_t count = 1, width = width_of(leaf.dtype);
    for (const int64_t size : shape) count *= size;
    std::vector<char> bytes(count * width);
    for (size_t k = 0; k < count; k++) std::memcpy(&bytes[k * width], &values_[i].type->defaults[leaf.dtype], width);
    memory.copy_in(data, bytes.data(), bytes.size());
    match.supply(i, data);
  }
  return made;
}

std::pair<const ss_parameter*, std::string> Arguments::locate(size_t position) const {
  std::pair<const ss_parameter*, std::string> found;
  size_t seen = 0;
  for (size_t i = 0; i < function_.parameter_count && seen <= position; i++) {
    const ss_parameter& parameter = function_.parameters[i];
    const auto count = [&](const ss_type&, const char*, const Path& path) {
      if (seen++ == position) found = {&parameter, path.text()};
    };
    for_each_leaf(*parameter.type, static_cast<const char*>(addresses_[i]), Path{nullptr, parameter.name, 0}, count);
  }
  return found;
}

void Arguments::fail(const ss_parameter& parameter, const std::string& path, ss_status status,
                     const std::string& problem) const {
  throw Failure(status, parameter.where, "argument `" + path + "` of `" + function_.name + "` " + problem);
}

void Arguments::fail_at(size_t position, ss_status status, const std::string& problem) const {
  const auto [parameter, path] = locate(position);
  fail(*parameter, path, status, problem);
}

}  // namespace ss
