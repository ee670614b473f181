// A small square matrix, padded to whole registers, and its products.
#pragma once

#include "parallel.h"
#include "rows_copy.h"

namespace geoattack {

// Padding may hold anything: products sum over the n true entries only, so it never reaches a true one.
template <class T>
class Matrix {
  static constexpr int kRows = 4, kChunks = 3;  // twelve sums and four operands fill AVX2's registers
  using V = Vector<T>;

 public:
  const int n, stride;

  explicit Matrix(int n)
      : n(n), stride(round_up(n, std::max(kLanes<T>, kRows)) + (n % 128 ? 0 : kLanes<T>)), data_(Index(stride) * stride) {}

  T* operator[](int i) const { return data_ + Index(i) * stride; }

  // The leading `rows` × `columns` block, from contiguous memory.
  void read(const T* from, int rows, int columns) { copy_rows(from, columns, data_, stride, rows, columns); }
  void read(const T* from) { read(from, n, n); }

  void transpose(const Matrix& source) { rows::transpose<T, T>(data_, stride, source[0], stride, n, n); }

  void write(T* to, int order) const { copy_rows(data_, stride, to, order, order, order); }
  void write(T* to) const { write(to, n); }

  void symmetric_part(const Matrix& source) {
    transpose(source);
    map([](auto a, auto b) { return a / 2 + b / 2; }, *this, source);
  }

  // Sets each register to update(the same register of each source).
  template <class Update, class... Sources>
  void map(const Update& update, const Sources&... sources) {
    T* to = data_;
    for (Index k = 0, size = Index(n) * stride; k < size; k += kLanes<T>) store(to + k, update(load<V>(sources[0] + k)...));
  }

  template <class Scale>
  void scale_rows(const Matrix& source, const Scale* scales) {
    for (int i = 0; i < n; ++i) {
      const T scale = T(scales[i]);
      for (int j = 0; j < n; j += kLanes<T>) store((*this)[i] + j, load<V>(source[i] + j) * scale);
    }
  }

  void add_to_diagonal(T value) {
    for (int i = 0; i < n; ++i) (*this)[i][i] += value;
  }

  void multiply(const Matrix& a, const Matrix& b) { product(a[0], stride, 1, b); }
  void multiply_transposed(const Matrix& a, const Matrix& b) { product(a[0], 1, stride, b); }  // aᵀ·b

 private:
  static void copy_rows(const T* from, Index from_stride, T* to, Index to_stride, int rows, int columns) {
    const int last = columns - kLanes<T>;  // the last register overlaps the one before
    for (int i = 0; i < rows; ++i, from += from_stride, to += to_stride) {
      if (last < 0) {
        for (int j = 0; j < columns; ++j) to[j] = from[j];
      } else {
        for (int j = 0; j < columns; j += kLanes<T>) store(to + std::min(j, last), load<V>(from + std::min(j, last)));
      }
    }
  }

  static int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

  void product(const T* a, Index a_row, Index a_column, const Matrix& b) {
    const int chunks = round_up(n, kLanes<T>) / kLanes<T>;
    int c = 0;
    for (; chunks - c >= kChunks && chunks - c != 4; c += kChunks) panel<kChunks>(a, a_row, a_column, b, c * kLanes<T>);
    for (; chunks - c >= 2; c += 2) panel<2>(a, a_row, a_column, b, c * kLanes<T>);
    if (c < chunks) panel<1>(a, a_row, a_column, b, c * kLanes<T>);
  }

  template <int Chunks>
  void panel(const T* a, Index a_row, Index a_column, const Matrix& b, int column) {
    for (int i = 0; i < n; i += kRows) {
      V sums[kRows][Chunks];
      for (auto& row : sums)
        for (V& sum : row) sum = V{};
      const T *left = a + i * a_row, *right = b[0] + column;
      for (int k = 0; k < n; ++k, left += a_column, right += stride)
        for (int r = 0; r < kRows; ++r)
          for (int c = 0; c < Chunks; ++c) sums[r][c] = madd(left[r * a_row], load<V>(right + c * kLanes<T>), sums[r][c]);
      for (int r = 0; r < kRows; ++r)
        for (int c = 0; c < Chunks; ++c) store((*this)[i + r] + column + c * kLanes<T>, sums[r][c]);
    }
  }

  Buffer<T> data_;
};

}  // namespace geoattack
