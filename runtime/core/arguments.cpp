#include "arguments.h"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>

namespace ss {

Signature::Signature(const nb::list& leaves, const nb::list& generics) : generic_count_(generics.size()) {
  const std::map<std::string, char> operators = {{"+", '+'}, {"*", '*'}, {"//", '/'}, {"min", '<'}, {"max", '>'}};
  const nb::object dtypes = nb::module_::import_("shapescript.runtime.abi").attr("DTYPES");
  std::vector<bool> is_solved(generic_count_);
  auto number_of = [&](nb::handle name) { return nb::cast<int>(generics.attr("index")(name)); };
  auto read_extent = [&](nb::handle size) {
    Extent extent;
    for (nb::handle token : nb::object(size["value"])) {
      if (nb::isinstance<nb::int_>(token)) {
        extent.postfix.push_back({'n', nb::cast<int64_t>(token)});
      } else if (nb::isinstance<nb::str>(token)) {
        extent.postfix.push_back({operators.at(nb::cast<std::string>(token)), 0});
      } else {
        extent.postfix.push_back({'s', number_of(token[0])});
      }
    }
    const nb::object solves = size.attr("get")("solves");
    if (!solves.is_none() && !is_solved[number_of(solves[0])]) {
      extent.solves = number_of(solves[0]);
      extent.factor = nb::cast<int64_t>(solves[1]);
      extent.offset = nb::cast<int64_t>(solves[2]);
      is_solved[extent.solves] = true;
    }
    extent_count_++;
    return extent;
  };
  for (nb::handle described : leaves) {
    Leaf leaf{nb::cast<std::string>(described["kind"])[0], kI64, {}};
    if (leaf.kind == 't') {
      leaf.dtype = static_cast<DType>(nb::cast<int>(dtypes.attr("index")(described["dtype"])));
      for (nb::handle axis : nb::object(described["axes"])) leaf.extents.push_back(read_extent(axis));
    } else if (leaf.kind == 's') {
      leaf.extents.push_back(read_extent(described["size"]));
    }
    leaves_.push_back(std::move(leaf));
  }
}

bool Signature::has_value(const Extent& extent, const int64_t* generics, int64_t value) {
  Slots stack(extent.postfix.size());
  int64_t* top = stack.data();
  for (const Token& token : extent.postfix) {
    if (token.kind == 'n' || token.kind == 's') {
      *top++ = token.kind == 'n' ? token.value : generics[token.value];
      continue;
    }
    const int64_t b = *--top;
    int64_t& a = top[-1];
    if (token.kind == '+' && __builtin_add_overflow(a, b, &a)) return false;
    if (token.kind == '*' && __builtin_mul_overflow(a, b, &a)) return false;
    if (token.kind == '<' || token.kind == '>') a = token.kind == '<' ? std::min(a, b) : std::max(a, b);
    if (token.kind == '/') {
      if (b == 0 || a == INT64_MIN) return false;
      a = a / b - (a % b != 0 && (a < 0) != (b < 0));
    }
  }
  return top[-1] == value;
}

bool Signature::accepts(const Tensors& tensors, PyObject* const* arguments, int64_t* generics, int64_t* slots) const {
  const bool tracks_gradients = tensors.is_grad_enabled();
  Slots found(extent_count_);
  int64_t* next = found.data();
  for (size_t i = 0; i < leaves_.size(); i++) {
    const Leaf& leaf = leaves_[i];
    PyObject* argument = arguments[i];
    if (leaf.kind == 't') {
      void* data;
      if (!tensors.view(argument, leaf.dtype, leaf.extents.size(), &data, next)) return false;
      if (tracks_gradients && tensors.requires_grad(argument)) return false;
      slots[i] = reinterpret_cast<int64_t>(data);
      next += leaf.extents.size();
    } else if (leaf.kind == 'f') {
      if (!PyFloat_CheckExact(argument)) return false;
      const double number = PyFloat_AS_DOUBLE(argument);
      std::memcpy(&slots[i], &number, sizeof number);
    } else {
      if (leaf.kind == 'b' ? !PyBool_Check(argument) : !PyLong_CheckExact(argument)) return false;
      int overflows;
      slots[i] = PyLong_AsLongLongAndOverflow(argument, &overflows);
      if (overflows) return false;
      if (leaf.kind == 's') *next++ = slots[i];
    }
  }
  std::fill_n(generics, generic_count_, 0);
  for (const bool solving : {true, false}) {
    next = found.data();
    for (const Leaf& leaf : leaves_) {
      for (const Extent& extent : leaf.extents) {
        const int64_t size = *next++;
        if (solving && extent.solves >= 0) {
          int64_t rest;
          if (__builtin_sub_overflow(size, extent.offset, &rest) || rest < 0) return false;
          generics[extent.solves] = rest / extent.factor;
        }
        if (!solving && !has_value(extent, generics, size)) return false;
      }
    }
  }
  return true;
}

}  // namespace ss
