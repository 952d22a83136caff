// Tensors with no memory, for listing a call's launches.
#include "tensors.h"

namespace ss {
namespace {

class Dry final : public Tensors {
 public:
  explicit Dry(nb::object make) : make_(std::move(make)) {}

  bool read(PyObject* object, const Leaf& leaf, Match& match) const override {
    SmallVector<int64_t> shape;
    for (nb::handle size : nb::object(nb::handle(object).attr("shape"))) shape.push_back(nb::cast<int64_t>(size));
    match.add_tensor(leaf, reinterpret_cast<void*>(kNowhere), shape.begin(), shape.size());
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
