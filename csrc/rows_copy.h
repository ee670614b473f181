// Copies between tensors and the transposed tiles of the row kernels, converting the dtype on the way.
#pragma once

#include <algorithm>

#include "vector_math.h"

namespace geoattack::rows {

// to[i][j] = from[i][j] for `lines` lines of `length` entries.
template <class To, class From>
inline void copy_lines(To* to, Index to_pitch, const From* from, Index from_pitch, Index lines, Index length) {
  constexpr int lanes = std::min({kLanes<To>, kLanes<From>, 8});
  const Index whole = length / lanes * lanes;
  for (Index i = 0; i < lines; ++i)
    for (Index j = 0; j < whole; j += lanes)
      store(to + i * to_pitch + j, load_as<To, lanes>(from + i * from_pitch + j));
  for (Index j = whole; j < length; ++j)
    for (Index i = 0; i < lines; ++i) to[i * to_pitch + j] = To(from[i * from_pitch + j]);
}

template <class To, class From>
PACK_INLINE void transpose_block(To* to, Index to_pitch, const From* from, Index from_pitch) {
  using V = Vector<float, 4>;
  if constexpr (sizeof(To) == 8 && sizeof(From) == 8) {
    for (int i = 0; i < 4; ++i)
      for (int j = 0; j < 4; ++j) to[j * to_pitch + i] = from[i * from_pitch + j];
  } else {  // one side is float, so shuffle in float
    const auto line = [&](int i) { return load_as<float, 4>(from + i * from_pitch); };
    const auto put = [&](int j, V v) { store(to + j * to_pitch, Vector<To, 4>{v[0], v[1], v[2], v[3]}); };
    const V a = line(0), b = line(1), c = line(2), d = line(3);
    const V ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
    const V cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
    put(0, V{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
    put(1, V{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
    put(2, V{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
    put(3, V{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
  }
}

// With a constant width, the compiler vectorises these two.
template <int Width, class To, class From>
void split(To* to, Index pitch, const From* from, Index count) {
#pragma omp simd
  for (Index i = 0; i < count; ++i)
    for (int j = 0; j < Width; ++j) to[j * pitch + i] = To(from[Width * i + j]);
}

template <int Width, class To, class From>
void interleave(To* to, const From* from, Index pitch, Index count) {
#pragma omp simd
  for (Index i = 0; i < count; ++i)
    for (int j = 0; j < Width; ++j) to[Width * i + j] = To(from[j * pitch + i]);
}

// to[j][i] = from[i][j] for `lines` lines of `length` entries.
template <class To, class From>
void transpose(To* __restrict to, Index to_pitch, const From* __restrict from, Index from_pitch, Index lines,
               Index length) {
  if (lines >= 4 && length >= 4) {  // the last blocks overlap their neighbours
    const auto block = [&](Index i, Index j) {
      i = std::min(i, lines - 4), j = std::min(j, length - 4);
      transpose_block(to + j * to_pitch + i, to_pitch, from + i * from_pitch + j, from_pitch);
    };
    if (lines < length) {  // the longer loop goes inside
      for (Index i = 0; i < lines; i += 4)
        for (Index j = 0; j < length; j += 4) block(i, j);
    } else {
      for (Index j = 0; j < length; j += 4)
        for (Index i = 0; i < lines; i += 4) block(i, j);
    }
  } else if (length == from_pitch && (length == 2 || length == 3)) {
    (length == 2 ? split<2, To, From> : split<3, To, From>)(to, to_pitch, from, lines);
  } else if (lines == to_pitch && (lines == 2 || lines == 3)) {
    (lines == 2 ? interleave<2, To, From> : interleave<3, To, From>)(to, from, from_pitch, length);
  } else if (lines < length) {
    for (Index i = 0; i < lines; ++i)
      for (Index j = 0; j < length; ++j) to[j * to_pitch + i] = To(from[i * from_pitch + j]);
  } else {
    for (Index j = 0; j < length; ++j)
      for (Index i = 0; i < lines; ++i) to[j * to_pitch + i] = To(from[i * from_pitch + j]);
  }
}

constexpr int kBlockRows = std::min(kLanes<float>, 8);
using Block = Vector<float, kBlockRows>;

// Transposes four vectors within each group of four lanes, where shuffles are cheapest.
template <int... Lane>
PACK_INLINE void transpose_groups(Block (&v)[4], std::integer_sequence<int, Lane...>) {
  const auto zip = [](Block a, Block b, auto half) {
    return Block{(Lane % 2 ? b : a)[Lane / 4 * 4 + 2 * half + Lane % 4 / 2]...};
  };
  const auto join = [](Block a, Block b, auto half) {
    return Block{(Lane % 4 / 2 ? b : a)[Lane / 4 * 4 + 2 * half + Lane % 2]...};
  };
  constexpr std::integral_constant<int, 0> low;
  constexpr std::integral_constant<int, 1> high;
  const Block a = zip(v[0], v[1], low), b = zip(v[2], v[3], low), c = zip(v[0], v[1], high), d = zip(v[2], v[3], high);
  v[0] = join(a, b, low), v[1] = join(a, b, high), v[2] = join(c, d, low), v[3] = join(c, d, high);
}

// Four entries of a row and, in a block of eight, the same four of the fourth row below.
template <int... Lane>
PACK_INLINE Block load_groups(const float* from, Index length, std::integer_sequence<int, Lane...>) {
  const Block a = load<Block>(from), b = load<Block>(from + (kBlockRows - 4) * (length - 1));
  return Block{(Lane < 4 ? a : b)[Lane]...};
}

template <class T, int... Lane>
PACK_INLINE void store_line(T* to, Block v, std::integer_sequence<int, Lane...>) {
  store(to, Vector<T, kBlockRows>{v[Lane]...});
}

// Both copies fetch the next tile as they go, since the processor's own prefetcher stops during the arithmetic.

// tile[j][i] = from[i][j] for contiguous rows. With `skip_first`, line 0 may be left out. Rows of three are read as
// four, which for the last of them needs another row to follow.
template <class T, class Stored>
void to_tile(T* __restrict tile, Index pitch, const Stored* __restrict from, Index rows, Index length, bool skip_first,
             bool followed) {
  Index i = 0;
  if constexpr (sizeof(Stored) == 4) {
    constexpr std::make_integer_sequence<int, kBlockRows> lanes;
    for (; length == 3 && i + kBlockRows < rows + followed; i += kBlockRows) {
      Block v[4];
      for (int k = 0; k < 4; ++k) v[k] = load_groups(from + (i + k) * 3, 3, lanes);
      transpose_groups(v, lanes);
      for (int k = 0; k < 3; ++k) store_line(tile + k * pitch + i, v[k], lanes);
    }
    for (; length >= 4 && i + kBlockRows <= rows; i += kBlockRows) {
      for (Index step = skip_first; step < length; step += 4) {
        const Index j = std::min(step, length - 4);  // the last block overlaps its neighbour
        for (int k = 0; k < 4 * kBlockRows; k += 16)
          __builtin_prefetch(from + (i + rows) * length + j * kBlockRows + k, 0, 2);
        Block v[4];
        for (int k = 0; k < 4; ++k) v[k] = load_groups(from + (i + k) * length + j, length, lanes);
        transpose_groups(v, lanes);
        for (int k = 0; k < 4; ++k) store_line(tile + (j + k) * pitch + i, v[k], lanes);
      }
    }
  }
  if (i < rows) transpose(tile + i, pitch, from + i * length, length, rows - i, length);
}

// to[i][j] = tile[j][i] for contiguous rows.
template <class T, class Stored>
void from_tile(Stored* __restrict to, const T* __restrict tile, Index pitch, Index rows, Index length) {
  Index i = 0;
  if constexpr (sizeof(Stored) == 4) {
    for (; length >= 4 && i + kBlockRows <= rows; i += kBlockRows) {
      for (Index step = 0; step < length; step += 4) {
        const Index j = std::min(step, length - 4);
        for (int k = 0; k < 4 * kBlockRows; k += 16)
          __builtin_prefetch(to + (i + rows) * length + j * kBlockRows + k, 1, 2);
        Block v[4];
        for (int k = 0; k < 4; ++k) v[k] = load_as<float, kBlockRows>(tile + (j + k) * pitch + i);
        transpose_groups(v, std::make_integer_sequence<int, kBlockRows>{});
        for (int k = 0; k < 4; ++k) {
          const Block r = v[k];
          store(to + (i + k) * length + j, Vector<float, 4>{r[0], r[1], r[2], r[3]});
          if constexpr (kBlockRows == 8) store(to + (i + k + 4) * length + j, Vector<float, 4>{r[4], r[5], r[6], r[7]});
        }
      }
    }
  }
  if (i < rows) transpose(to + i * length, length, tile + i, pitch, length, rows - i);
}

}  // namespace geoattack::rows
