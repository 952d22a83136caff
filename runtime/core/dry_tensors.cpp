// Tensors with no memory, for listing a call's launches.
#include "tensors.h"

namespace ss {
namespace {

class Dry final : public Tensors {
 public:
  explicit Dry(nb::object make) : make_(std::move(make)) {}

  bool view(PyObject* object, DType, int rank, void** data, int64_t* shape) const override {
    const nb::object sizes = nb::handle(object).attr("shape");
    for (int i = 0; i < rank; i++) shape[i] = nb::cast<int64_t>(sizes[i]);
    *data = reinterpret_cast<void*>(kNowhere);
    return true;
  }
  // A call tells its intermediates apart by their addresses.
  nb::object empty(DType dtype, const int64_t* shape, int64_t rank, void** data) const override {
    *data = reinterpret_cast<void*>(kNowhere + ++made_ * kAlignment);
    return make_(static_cast<int>(dtype), to_list(shape, rank));
  }
  int threads() const override { return 1; }

 private:
  static constexpr uintptr_t kAlignment = 512;
  nb::object make_;
  mutable uintptr_t made_ = 0;
};

}  // namespace

std::unique_ptr<Tensors> dry_tensors(nb::object make) { return std::make_unique<Dry>(std::move(make)); }

}  // namespace ss
