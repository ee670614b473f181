// Copies between tensors and the transposed tiles of the row kernels, converting the dtype on the way.
#pragma once

#include <algorithm>

#include "simd.h"

namespace geoattack::rows {

template <int Lanes, class To, class From>
inline void convert(To* to, const From* from) {
  store(to, __builtin_convertvector(load<Vector<From, Lanes>>(from), Vector<To, Lanes>));
}

// to[i][j] = from[i][j] for `lines` lines of `length` entries.
template <class To, class From>
inline void copy_lines(To* to, Index to_pitch, const From* from, Index from_pitch, Index lines, Index length) {
  const Index whole = length / 8 * 8;
  for (Index j = 0; j < whole; j += 8)
    for (Index i = 0; i < lines; ++i) convert<8>(to + i * to_pitch + j, from + i * from_pitch + j);
  for (Index j = whole; j < length; ++j)
    for (Index i = 0; i < lines; ++i) to[i * to_pitch + j] = To(from[i * from_pitch + j]);
}

template <class To, class From>
inline void transpose_block(To* to, Index to_pitch, const From* from, Index from_pitch) {
  using V = Vector<float, 4>;
  if constexpr (sizeof(To) == 8 && sizeof(From) == 8) {
    for (int i = 0; i < 4; ++i)
      for (int j = 0; j < 4; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
  } else {  // one side is float, so shuffle in float
    const auto line = [&](int i) { return __builtin_convertvector(load<Vector<From, 4>>(from + i * from_pitch), V); };
    const auto put = [&](int j, V v) { store(to + j * to_pitch, __builtin_convertvector(v, Vector<To, 4>)); };
    const V a = line(0), b = line(1), c = line(2), d = line(3);
    const V ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
    const V cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
    put(0, V{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
    put(1, V{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
    put(2, V{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
    put(3, V{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
  }
}

// to[j][i] = from[i][j] for `lines` lines of `length` entries.
template <class To, class From>
void transpose(To* __restrict to, Index to_pitch, const From* __restrict from, Index from_pitch, Index lines,
               Index length) {
  if (lines >= 4 && length >= 4) {  // the last blocks overlap their neighbours
    for (Index next_i = 0; next_i < lines; next_i += 4)
      for (Index next_j = 0; next_j < length; next_j += 4) {
        const Index i = std::min(next_i, lines - 4), j = std::min(next_j, length - 4);
        transpose_block(to + j * to_pitch + i, to_pitch, from + i * from_pitch + j, from_pitch);
      }
  } else if (length == 2 && from_pitch == 2) {  // with a constant pitch, the compiler vectorises these two
    for (Index i = 0; i < lines; ++i) to[i] = To(from[2 * i]), to[to_pitch + i] = To(from[2 * i + 1]);
  } else if (lines == 2 && to_pitch == 2) {
    for (Index j = 0; j < length; ++j) to[2 * j] = To(from[j]), to[2 * j + 1] = To(from[from_pitch + j]);
  } else if (lines < length) {
    for (Index i = 0; i < lines; ++i)
      for (Index j = 0; j < length; ++j) to[j * to_pitch + i] = To(from[i * from_pitch + j]);
  } else {
    for (Index j = 0; j < length; ++j)
      for (Index i = 0; i < lines; ++i) to[j * to_pitch + i] = To(from[i * from_pitch + j]);
  }
}

}  // namespace geoattack::rows
