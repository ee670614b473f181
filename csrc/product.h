// Products and transposes of matrices whose rows are padded to whole registers.
#pragma once

#include <utility>

#include "parallel.h"

namespace geoattack {

inline int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

// The lanes of a and b in turn, from the lower or upper half of each 16 bytes, within which shuffles are cheapest.
template <class T, int Half, int... Lane>
inline Vector<T> zip(Vector<T> a, Vector<T> b, std::integer_sequence<int, Lane...>) {
  constexpr int group = 16 / sizeof(T);
  return Vector<T>{(Lane % 2 ? b : a)[Lane / group * group + Half * group / 2 + Lane % group / 2]...};
}

// The even or odd runs of `Run` lanes of a and b, in turn.
template <class T, int Run, int Half, int... Lane>
inline Vector<T> weave(Vector<T> a, Vector<T> b, std::integer_sequence<int, Lane...>) {
  return Vector<T>{(Lane & Run ? b : a)[(Lane & ~Run) + Half * Run]...};
}

template <class T, int Run = 1>
[[gnu::always_inline]] inline void transpose_registers(Vector<T> (&v)[kLanes<T>]) {
  constexpr int group = 16 / sizeof(T);
  constexpr std::make_integer_sequence<int, kLanes<T>> lanes;
  if constexpr (Run < kLanes<T>) {
    Vector<T> next[kLanes<T>];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) {
      if constexpr (Run < group) {
        const int from = i / group * group + i % group / 2;
        next[i] =
            i % 2 ? zip<T, 1>(v[from], v[from + group / 2], lanes) : zip<T, 0>(v[from], v[from + group / 2], lanes);
      } else {
        next[i] = i & Run ? weave<T, Run, 1>(v[i & ~Run], v[i], lanes) : weave<T, Run, 0>(v[i], v[i | Run], lanes);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes<T>; ++i) v[i] = next[i];
    transpose_registers<T, 2 * Run>(v);
  }
}

// Transposes a square of registers: they come from source(k) and go to sink(k, register).
template <class T, class Source, class Sink>
[[gnu::always_inline]] inline void transpose_square(const Source& source, const Sink& sink) {
  Vector<T> v[kLanes<T>];
#pragma GCC unroll 16
  for (int k = 0; k < kLanes<T>; ++k) v[k] = source(k);
  transpose_registers<T>(v);
#pragma GCC unroll 16
  for (int k = 0; k < kLanes<T>; ++k) sink(k, v[k]);
}

// 0, 1, 2 and so on.
template <class T>
inline Vector<T> lane_numbers() {
  Vector<T> numbers{};
  for (int i = 0; i < kLanes<T>; ++i) numbers[i] = i;
  return numbers;
}

// What a product may skip. Triangular operands must hold their zeros.
enum Shape { kFull = 0, kLowerResult = 1, kLowerLeft = 2, kLowerRight = 4, kUpperRight = 8 };

// result = left·right, in whole registers. Each entry is one sum in order, however the work is tiled or shared.
template <class T>
struct Product {
  T* result;
  const T *left, *right;
  Index stride, left_row, left_column;  // `stride` is that of the result and of the right operand
  int rows, columns, depth, shape;

  [[gnu::noinline]] void run(int threads = 1) const {
    const Index cycles = Index(rows) * columns * depth / (4 * kLanes<T>);
    if (threads == 1) return run_share(0, 1);
    parallel_for(threads, cycles / threads, threads, [&](Index begin, Index end) {
      for (Index share = begin; share < end; ++share) run_share(int(share), threads);
    });
  }

 private:
  using V = Vector<T>;
  static constexpr int kWidth = kLanes<T>;

  // Panels of three registers: twelve sums and four operands fill AVX2's sixteen.
  [[gnu::noinline]] void run_share(int share, int shares) const {
    const int chunks = (columns + kWidth - 1) / kWidth;
    for (int c = 0, width, turn = 0; c < chunks; c += width, turn = turn + 1 == shares ? 0 : turn + 1) {
      width = chunks - c == 4 ? 2 : std::min(3, chunks - c);
      if (turn != share) continue;
      int i = 0;
      const int j = c * kWidth;
      if (shape & kLowerResult) {
        i = j;
        if (width > 1) i = strip<1>(i, std::min(rows, i + kWidth), j);
        if (width > 2) i = strip<2>(i, std::min(rows, i + kWidth), j);
      }
      width == 3 ? strip<3>(i, rows, j) : width == 2 ? strip<2>(i, rows, j) : strip<1>(i, rows, j);
    }
  }

  template <int Chunks>
  int strip(int i, int end, int j) const {
    if constexpr (Chunks == 1)
      for (; i + 8 <= end; i += 8) tile<8, 1>(i, j);
    for (; i + 4 <= end; i += 4) tile<4, Chunks>(i, j);
    if (i + 2 <= end) tile<2, Chunks>(i, j), i += 2;
    if (i < end) tile<1, Chunks>(i, j);
    return end;
  }

  template <int Rows, int Chunks>
  [[gnu::always_inline]] void tile(int i, int j) const {
    const Index pitch = stride, down = left_row, across = left_column;
    const int begin = shape & kLowerRight ? j : 0;
    int end = shape & kLowerLeft ? std::min(depth, i + Rows) : depth;
    if (shape & kUpperRight) end = std::min(end, j + Chunks * kWidth);
    V sums[Rows][Chunks];
    for (auto& row : sums)
      for (V& sum : row) sum = V{};
    const T *a = left + i * down + begin * across, *b = right + begin * pitch + j;
    for (int k = begin; k < end; ++k, a += across, b += pitch)
      for (int r = 0; r < Rows; ++r)
        for (int c = 0; c < Chunks; ++c) sums[r][c] = madd(a[r * down], load<V>(b + c * kWidth), sums[r][c]);
    T* const to = result + i * pitch + j;
    for (int r = 0; r < Rows; ++r)
      for (int c = 0; c < Chunks; ++c) store(to + r * pitch + c * kWidth, sums[r][c]);
  }
};

}  // namespace geoattack
