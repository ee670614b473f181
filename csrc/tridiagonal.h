// Householder's reduction of symmetric matrices to tridiagonal form.
//
// One source runs two ways. With Lanes = kLanes<T>, a register holds the same entry of several matrices, which
// vectorises even serial chains. With Lanes = 1 it holds neighbouring columns of one matrix, which suits large matrices
// and small batches. Every decision is a mask per lane, so no matrix feels its neighbours. Multiply-adds are spelled
// out, and the compiler forms no others, so a result does not depend on the way taken.
#pragma once

#include <limits>

#include "matrix.h"

namespace geoattack {

template <class T>
constexpr T kRoundoff = std::numeric_limits<T>::epsilon() / 2;
template <class T>
constexpr T kTinySquare = std::numeric_limits<T>::min() / kRoundoff<T>;

// Calls body(width, first) on panels that cover [begin, end). `width` is an integral_constant of at most Most.
template <int Most, class Body>
[[gnu::always_inline]] inline void for_panels(int begin, int end, const Body& body) {
  for (; begin + Most <= end; begin += Most) body(std::integral_constant<int, Most>{}, begin);
  if constexpr (Most > 1)
    if (begin < end) for_panels<Most - 1>(begin, end, body);
}

template <class T, int Lanes>
class Tridiagonal {
 public:
  using Entry = Vector<T, Lanes>;  // one entry of every matrix
  using Chunk = Vector<T>;         // one register of a row
  static constexpr int kColumns = kLanes<T> / Lanes;
  const int n, chunks, stride;

 private:
  // Matrices are scaled to this exponent: squares cannot overflow, and underflow only far below rounding.
  static constexpr int kExponent = 30;
  Buffer<Entry> memory_;
  Entry *const tau_ = memory_, *const w_ = tau_ + stride, *const next_w_ = w_ + stride,
               *const a_ = next_w_ + 3 * stride;

 public:
  Entry *const d = next_w_ + stride, *const e = d + stride;  // the diagonal, and the entries beside it
  Entry half_scale{};                                        // the matrix was multiplied by this twice
  Entry poison{};                                            // zero, or NaN for a bad matrix

  explicit Tridiagonal(int n)
      : n(n),
        chunks((n + kColumns - 1) / kColumns),
        stride(Lanes > 1 ? n | 1
                         : (chunks + 1) / 4 * 4 * kColumns + 2 * kColumns),  // a column lands in many cache sets
        memory_(Index(n + 5) * stride + kLanes<T>) {}

  // Lanes beyond `count` repeat the last matrix. A negative max_skew reads the lower triangle; see eigh in
  // kernels/torch_ops/spd.py.
  void reduce(Matrices<T>& matrices, int count, T max_skew) {
    read(matrices, count, max_skew < 0);
    symmetrise_and_scale(max_skew);
    tridiagonalise();
  }

  // z = the reflections' product times z, for the chunks of columns [begin, end). Entry (i, chunk c) is at
  // z[i·down + c·across]. If z starts as the identity, the reflections that would meet only zeros are skipped.
  [[gnu::noinline]] void reflect(Entry* z, Index down, Index across, int begin, int end, bool from_identity) const {
    for_panels<4>(begin, end, [&](auto width, int c) {
      const int top = std::min(n - 3, from_identity ? (c + width) * kColumns - 2 : n);
      if (top >= 0) reflect_panel<width>(z + c * across, down, across, top);
    });
  }

 private:
  static Entry all(T value) { return Entry{} + value; }
  Entry* row(int i) const { return a_ + Index(i) * stride; }

  void read(Matrices<T>& matrices, int count, bool lower) {
    const T* from[Lanes];
    for (int m = 0; m < Lanes; ++m) from[m] = matrices[std::min(m, count - 1)][0];
    const Index pitch = matrices[0].stride;
    for (int i = 0; i < n; ++i)  // what spills over a row's end is overwritten by the next row
      for (int j = 0, end = lower ? i + 1 : n; j < end; j += kLanes<T>) {
        Entry* const to = row(i) + j;
        const auto line = [&](int m) { return load<Chunk>(from[m] + i * pitch + j); };
        if constexpr (Lanes > 1)
          transpose_square<T>(line, [=](int k, Chunk v) { to[k] = v; });
        else
          store(to, line(0));
      }
  }

  void symmetrise_and_scale(T max_skew) {
    Entry peak{}, skew{}, bad{};
    for (int i = 0; i < n; ++i) {
      Entry row_peak{}, row_skew{}, row_bad{};
      for (int j = 0; j <= i; ++j) {
        Entry& lower = row(i)[j];
        if (max_skew < 0) {
          row_peak = vmax(row_peak, vmax(lower, -lower));
        } else {
          const Entry upper = row(j)[i], high = vmax(lower, upper), low = lower < upper ? lower : upper;
          row_peak = vmax(row_peak, vmax(high, -low)), row_skew = vmax(row_skew, high - low);
          lower = lower == upper ? lower : lower / 2 + upper / 2;
        }
        row_bad += lower - lower;  // zero, or NaN if the entry is not finite
      }
      peak = vmax(peak, row_peak), skew = vmax(skew, row_skew), bad += row_bad;
    }
    poison = max_skew < 0 ? bad : (skew > max_skew * peak ? all(NAN) : bad);

    // The scale is applied as two equal powers of two, since its square may not be a T.
    using Format = rows::Format<T>;
    using Bits = Vector<typename rows::Pack<T>::Word, Lanes>;
    const Bits exponent = (load<Bits>(&peak) << 1) >> (Format::kMantissa + 1);
    const Bits half_bits = ((kExponent + 3 * Format::kBias - exponent) >> 1) << Format::kMantissa;
    const Entry half = half_scale = load<Entry>(&half_bits);
    const auto sound = poison == 0;
    for (int i = 0; i < n; ++i) {
      for (int j = 0; j <= i; ++j) row(j)[i] = row(i)[j] = sound ? row(i)[j] * half * half : Entry{};
      for (int j = n; j < chunks * kColumns; ++j) row(i)[j] = Entry{};
    }
  }

  Entry dot(const Entry* x, const Entry* y, int j) const {
    Entry sums[4] = {};
    for (; j + 4 <= n; j += 4)
      for (int k = 0; k < 4; ++k) sums[k] = madd(x[j + k], y[j + k], sums[k]);
    for (; j < n; ++j) sums[0] = madd(x[j], y[j], sums[0]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Leaves reflection k, I − tau·v·vᵀ, in tau_[k] and row k. One pass over the matrix applies a reflection, as
  // A − v·wᵀ − w·vᵀ, and multiplies by the next one's v.
  [[gnu::noinline]] void tridiagonalise() {
    Entry *w = w_, *next_w = next_w_;
    std::fill_n(w, stride, Entry{});
    const Entry* v = w;  // no reflection comes before the first
    for (int k = 0; k < n; ++k) {
      Entry* const next_v = row(k);
      const int first = k + 1;
      const Entry vk = v[k], wk = w[k];
      for (int j = k / kColumns * kColumns; j < n; j += kColumns)
        store(next_v + j, madd(wk, load<Chunk>(v + j), madd(vk, load<Chunk>(w + j), load<Chunk>(next_v + j))));
      d[k] = next_v[k];
      if (first == n) break;
      if (first + 1 == n) {
        e[k] = next_v[first];
        continue;
      }
      const Entry tau = find_reflection(k);
      for_panels<4>(first / kColumns, chunks,
                    [&](auto width, int c) { update_panel<width>(v, w, next_v, next_w, first, c * kColumns); });
      v = next_v, std::swap(w, next_w);
      const Entry correction = dot(w, v, first) * tau / 2;
      for (int j = first / kColumns * kColumns; j < n; j += kColumns)  // w is kept with its sign changed
        store(w + j, madd(-correction, load<Chunk>(v + j), load<Chunk>(w + j)) * -tau);
      for (int j = first / kColumns * kColumns; j < first; ++j) w[j] = Entry{};
    }
  }

  Entry find_reflection(int k) {
    Entry* const v = row(k);
    const int first = k + 1;
    const Entry head = v[first], tail = dot(v, v, first + 1);
    const auto needed = tail > kTinySquare<T>;
    const Entry length = vsqrt(head * head + tail), beta = head < 0 ? length : -length;
    const Entry inverse = needed ? 1 / (head - beta) : Entry{};
    e[k] = needed ? beta : head;
    for (int j = first / kColumns * kColumns; j < n; j += kColumns) store(v + j, load<Chunk>(v + j) * inverse);
    for (int j = first / kColumns * kColumns; j < first; ++j) v[j] = Entry{};
    v[first] = all(1);
    return tau_[k] = needed ? (beta - head) / beta : Entry{};
  }

  template <int Width>
  void update_panel(const Entry* v, const Entry* w, const Entry* next_v, Entry* next_w, int first, int column) {
    Chunk vs[Width], ws[Width], sums[Width];
    for (int c = 0; c < Width; ++c)
      vs[c] = load<Chunk>(v + column + c * kColumns), ws[c] = load<Chunk>(w + column + c * kColumns), sums[c] = Chunk{};
    Entry* target = row(first) + column;
    for (Index i = first, end = n, down = stride; i < end; ++i, target += down) {
      const Entry vi = v[i], wi = w[i], weight = next_v[i];
      for (int c = 0; c < Width; ++c) {
        const Chunk entry = madd(wi, vs[c], madd(vi, ws[c], load<Chunk>(target + c * kColumns)));
        store(target + c * kColumns, entry);
        sums[c] = madd(weight, entry, sums[c]);
      }
    }
    for (int c = 0; c < Width; ++c) store(next_w + column + c * kColumns, sums[c]);
  }

  // Applies reflections top..0. One pass applies one of them and multiplies by the next.
  template <int Width>
  void reflect_panel(Entry* z, Index down, Index across, int top) const {
    const int end = n;
    Chunk sums[Width], weights[Width];
    for (Chunk& sum : sums) sum = Chunk{};
    for (int i = top + 1; i < end; ++i)
      for (int c = 0; c < Width; ++c) sums[c] = madd(row(top)[i], load<Chunk>(z + i * down + c * across), sums[c]);
    for (int k = top; k >= 0; --k) {
      const Entry *v = row(k), *next_v = row(std::max(k - 1, 0));
      Entry* target = z + k * down;
      for (int c = 0; c < Width; ++c) weights[c] = sums[c] * -tau_[k], sums[c] = load<Chunk>(target + c * across);
      for (int i = k + 1; i < end; ++i) {
        const Entry vi = v[i], weight = next_v[i];
        target += down;
        for (int c = 0; c < Width; ++c) {
          const Chunk entry = madd(vi, weights[c], load<Chunk>(target + c * across));
          store(target + c * across, entry);
          sums[c] = madd(weight, entry, sums[c]);
        }
      }
    }
  }
};

}  // namespace geoattack
