// Binds the SPD primitives, once for each dtype, with addresses in place of pointers.
#include "spd.h"

#include <pybind11/pybind11.h>

namespace py = pybind11;

namespace geoattack {
namespace {

template <class Arg>
using Passed = std::conditional_t<std::is_pointer_v<Arg>, std::uintptr_t, Arg>;

template <class... Args>
void bind(py::module_& module, const char* name, void (*kernel)(Args...)) {
  module.def(name, [kernel](Passed<Args>... args) { kernel(Args(args)...); }, py::call_guard<py::gil_scoped_release>());
}

template <class T>
void bind_dtype(py::module_ module) {
  bind(module, "eigh", eigh<T>);
  bind(module, "compose", compose<T>);
  bind(module, "compose_backward", compose_backward<T>);
  bind(module, "congruence", congruence<T>);
  bind(module, "project", project<T>);
  bind(module, "rpgd_step", rpgd_step<T>);
}

}  // namespace

void bind_spd(py::module_& module) {
  bind_dtype<float>(module.def_submodule("spd_float32"));
  bind_dtype<double>(module.def_submodule("spd_float64"));
}

}  // namespace geoattack
