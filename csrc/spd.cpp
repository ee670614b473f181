// Binds the SPD primitives, once for each dtype, with addresses in place of pointers.
#include "bind.h"
#include "geodesic_ball.h"
#include "pencil.h"

namespace py = pybind11;

namespace geoattack {
namespace {

template <class T>
void bind_dtype(py::module_ module) {
  bind_kernel(module, "eigh", eigh<T>);
  bind_kernel(module, "eigh_backward", eigh_backward<T>);
  bind_kernel(module, "matrix_function", matrix_function<T>);
  bind_kernel(module, "pencil", pencil<T>);
  bind_kernel(module, "sandwich", sandwich<T>);
  bind_kernel(module, "sandwich_backward", sandwich_backward<T>);
  bind_kernel(module, "compose", compose<T>);
  bind_kernel(module, "compose_backward", compose_backward<T>);
  bind_kernel(module, "congruence", congruence<T>);
  bind_kernel(module, "rpgd_step", rpgd_step<T>);
}

}  // namespace

void bind_spd(py::module_& module) {
  bind_dtype<float>(module.def_submodule("spd_float32"));
  py::module_ wide = module.def_submodule("spd_float64");
  bind_dtype<double>(wide);
  bind_kernel(wide, "pencil_backward", pencil_backward);
}

}  // namespace geoattack
