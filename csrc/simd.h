// One SIMD register as a GCC/Clang vector. No intrinsics, so one source serves every instruction set.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace geoattack {

using Index = std::int64_t;

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  using type = T;
};

template <class T>
constexpr int kLanes = VECTOR_BYTES / sizeof(T);

// With one lane this is T itself, so the same template code also runs on plain numbers.
template <class T, int Lanes = kLanes<T>>
using Vector = typename VectorOf<T, Lanes>::type;

template <class V, class T>
inline V load(const T* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V, class T>
inline void store(T* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <class V>
inline V vabs(V v) {
  return v < 0 ? -v : v;
}

template <class V>
inline V vmax(V a, V b) {
  return a > b ? a : b;
}

template <class V>
inline V vsqrt(V v) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::sqrt(v);
  } else {
    V root{};
    for (unsigned i = 0; i < sizeof(V) / sizeof(v[0]); ++i) root[i] = std::sqrt(v[i]);
    return root;
  }
}

template <class V>
inline auto lane(const V& v, [[maybe_unused]] int i) {
  if constexpr (std::is_floating_point_v<V>) return v;
  else return v[i];
}

// a·b + c, in one rounding where the processor can. `a` may be a plain number.
template <class A, class V>
inline V madd(A a, V b, V c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  if constexpr (std::is_floating_point_v<V>) {
    return std::fma(a, b, c);
  } else {
    const V factor = a - V{};
    V sum{};
#pragma GCC unroll 1  // unrolled, GCC would leave it as scalar code
    for (unsigned i = 0; i < sizeof(V) / sizeof(b[0]); ++i) sum[i] = std::fma(factor[i], b[i], c[i]);
    return sum;
  }
#else
  return a * b + c;
#endif
}

}  // namespace geoattack
