// A square matrix, padded to whole registers.
#pragma once

#include <optional>

#include "product.h"
#include "vector_math.h"

namespace geoattack {

template <class T, class V>
inline T largest_lane(V v) {
  T largest = v[0];
  for (int i = 1; i < kLanes<T>; ++i) largest = vmax(largest, v[i]);
  return largest;
}

template <class T, class V>
inline T lane_sum(V v) {
  return rows::sum_lanes<T>(v, std::make_integer_sequence<int, kLanes<T> / 2>{});
}

// Padding may hold anything: products sum over the n true entries only, so it never reaches a true one.
template <class T>
class Matrix {
  using V = Vector<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  const int n, padded, stride, threads;  // `threads` share each product

  // A stride of many cache lines would put a column in few cache sets. `rows` makes room for more than n of them.
  explicit Matrix(int n, int threads = 1, int rows = 0)
      : n(n),
        padded(round_up(n, kWidth)),
        stride(padded * sizeof(T) % 256 ? padded : padded + 64 / sizeof(T)),
        threads(threads),
        data_(Index(std::max(padded, rows)) * stride) {}

  T* operator[](int i) const { return data_ + Index(i) * stride; }

  // The leading `rows` × `columns` block, from contiguous memory.
  template <class From>
  void read(const From* from, int rows, int columns) {
    copy_rows<From, T>(from, columns, data_, stride, rows, columns);
  }
  template <class From>
  void read(const From* from) {
    read(from, n, n);
  }

  void write(T* to) const { copy_rows<T, T>(data_, stride, to, n, n, n); }

  [[gnu::noinline]] void transpose(const Matrix& source) {
    const Index pitch = stride;
    for (int i = 0, size = padded; i < size; i += kWidth)
      for (int j = 0; j < size; j += kWidth) {
        const T* from = source[j] + i;
        T* to = (*this)[i] + j;
        transpose_square<T>([=](int k) { return load<V>(from + k * pitch); },
                            [=](int k, V v) { store(to + k * pitch, v); });
      }
  }

  // Copies the lower triangle over the upper one.
  [[gnu::noinline]] void mirror() {
    const Index pitch = stride;
    for (int i = 0, size = padded; i < size; i += kWidth) {
      for (int j = 0; j < i; j += kWidth) {
        T *lower = (*this)[i] + j, *upper = (*this)[j] + i;
        transpose_square<T>([=](int k) { return load<V>(lower + k * pitch); },
                            [=](int k, V v) { store(upper + k * pitch, v); });
      }
      T* corner = (*this)[i] + i;
      const auto line = [=](int k) { return load<V>(corner + k * pitch); };
      transpose_square<T>(line, [=](int k, V v) { store(corner + k * pitch, lane_numbers<T>() > T(k) ? v : line(k)); });
    }
  }

  void symmetric_part(const Matrix& source) {
    transpose(source);
    map([](auto a, auto b) { return a / 2 + b / 2; }, *this, source);
  }

  // Sets each register to update(the same register of each source).
  template <class Update, class... Sources>
  void map(const Update& update, const Sources&... sources) {
    [=](T* to, Index size, auto*... from) {
      for (Index k = 0; k < size; k += kWidth) store(to + k, update(load<V>(from + k)...));
    }((*this)[0], Index(n) * stride, sources[0]...);
  }

  // Folds the registers of each column with step(total, register), and the columns with merge. Padding counts as zero.
  template <class Step, class Merge>
  V fold(const Step& step, const Merge& merge) const {
    V total{};
    for (int j = 0; j < n; j += kWidth) {
      V even{}, odd{};
      int i = 0;
      for (; i + 1 < n; i += 2)
        even = step(even, load<V>((*this)[i] + j)), odd = step(odd, load<V>((*this)[i + 1] + j));
      if (i < n) even = step(even, load<V>((*this)[i] + j));
      total = merge(total, lane_numbers<T>() < T(n - j) ? merge(even, odd) : V{});
    }
    return total;
  }

  // The largest magnitude. It may pass over a NaN.
  T peak() const {
    return largest_lane<T>(fold([](V top, V v) { return vmax(top, vmax(v, -v)); }, vmax<V>));
  }

  T sum_of_squares() const {
    return lane_sum<T>(fold([](V sum, V v) { return madd(v, v, sum); }, [](V a, V b) { return a + b; }));
  }

  template <class Scale>
  void scale_rows(const Matrix& source, const Scale* scales) {
    for (int i = 0, size = n; i < size; ++i) {
      const T scale = T(scales[i]), *from = source[i];
      T* to = (*this)[i];
      for (int j = 0; j < size; j += kWidth) store(to + j, load<V>(from + j) * scale);
    }
  }

  void add_to_diagonal(T value) {
    for (int i = 0; i < n; ++i) (*this)[i][i] += value;
  }

  void multiply(const Matrix& a, const Matrix& b, int shape = kFull) { product(a[0], stride, 1, b, shape); }
  void multiply_transposed(const Matrix& a, const Matrix& b, int shape = kFull) { product(a[0], 1, stride, b, shape); }

  // a·b and aᵀ·b where the result is known to be symmetric. It is exactly so.
  void multiply_symmetric(const Matrix& a, const Matrix& b) { multiply(a, b, kLowerResult), mirror(); }
  void multiply_transposed_symmetric(const Matrix& a, const Matrix& b) {
    multiply_transposed(a, b, kLowerResult), mirror();
  }

 private:
  template <class From, class To>
  static void copy_rows(const From* from, Index from_stride, To* to, Index to_stride, int rows, int columns) {
    const int last = columns - kWidth;  // the last register overlaps the one before
    for (int i = 0; i < rows; ++i, from += from_stride, to += to_stride) {
      if (last < 0) {
        for (int j = 0; j < kWidth - 1; ++j)  // a constant count, or this becomes a slow call of memcpy
          if (j < columns) to[j] = from[j];
      } else {
        for (int j = 0; j < columns; j += kWidth)
          store(to + std::min(j, last), rows::load_as<To, kWidth>(from + std::min(j, last)));
      }
    }
  }

  void product(const T* a, Index a_row, Index a_column, const Matrix& b, int shape) {
    Product<T>{data_, a, b[0], stride, a_row, a_column, n, n, n, shape}.run(threads);
  }

  Buffer<T> data_;
};

// One matrix for each lane of a solver.
template <class T>
class Matrices {
 public:
  Matrices(int count, int n, int threads) {
    for (int m = 0; m < count; ++m) all_[m].emplace(n, threads);
  }
  Matrix<T>& operator[](int m) { return *all_[m]; }

 private:
  std::optional<Matrix<T>> all_[kLanes<T>];
};

// The threads that each matrix of a batch may use for itself.
inline int threads_within(Index batch, int threads) { return batch == 1 ? threads : 1; }

}  // namespace geoattack
