// Binds a kernel with addresses in place of its pointers, and without the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace geoattack {

template <class Arg>
using Address = std::conditional_t<std::is_pointer_v<Arg>, std::uintptr_t, Arg>;

template <class... Args>
void bind_kernel(pybind11::module_& module, const char* name, void (*kernel)(Args...)) {
  module.def(name, [kernel](Address<Args>... args) { kernel(Args(args)...); },
             pybind11::call_guard<pybind11::gil_scoped_release>());
}

}  // namespace geoattack
