// The Python module. Buffers arrive as addresses: kernels/native_ops checks their shape, dtype and contiguity.
#include <pybind11/pybind11.h>

#include <string>

namespace geoattack {
void bind_loop(pybind11::module_& module);
void bind_rows(pybind11::module_& module);
void bind_spd(pybind11::module_& module);
}

static bool cpu_supports(const std::string& isa) {
#if defined(__x86_64__)
  if (isa == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (isa == "avx512")
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
#endif
  return isa == "baseline";
}

PYBIND11_MODULE(MODULE_NAME, module) {
  module.def("cpu_supports", &cpu_supports);
  geoattack::bind_loop(module);
  geoattack::bind_rows(module);
  geoattack::bind_spd(module);
}
