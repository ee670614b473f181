#include <pybind11/pybind11.h>
namespace geoattack {
void bind_spd(pybind11::module_&) {}
}
